"""Names for the values that no Python type describes."""

from typing import Any, TypeAlias

import jax
import numpy as np

# An array on the host or on a device, or a traced one.
Array: TypeAlias = np.ndarray | jax.Array
# A JAX pytree: arrays and numbers, nested in tuples, dicts and registered classes.
Tree: TypeAlias = Any
