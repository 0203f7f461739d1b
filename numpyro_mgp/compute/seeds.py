"""Random streams that depend on the user's key and their own names alone."""

from dataclasses import dataclass
from hashlib import blake2b

import jax
import numpy as np

from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.errors import DataError

# The type of one of `key_data`'s keys, for tracing.
KEY = jax.ShapeDtypeStruct((2,), np.uint32)


@dataclass(frozen=True)
class Seed:
    """A node in a tree of random streams: ``seed["bags", 7]`` is a child.

    A stream depends on the user's key and its own path alone, so the order in
    which threads run cannot change a result.
    """

    path: tuple[str | int, ...]

    @classmethod
    def from_key(cls, rng_key: jax.Array) -> "Seed":
        try:
            (words,) = np.atleast_2d(jax.random.key_data(rng_key))
        except (TypeError, ValueError, AttributeError) as error:
            raise DataError(
                "The first argument of `run` is not one JAX random key. "
                "Pass `jax.random.key(0)`, then the model's arguments."
            ) from error
        return cls(tuple(int(word) for word in words))

    def __getitem__(self, path: str | int | tuple[str | int, ...]) -> "Seed":
        steps = path if isinstance(path, tuple) else (path,)
        return Seed((*self.path, *(s if isinstance(s, str) else int(s) for s in steps)))

    def generator(self) -> np.random.Generator:
        digest = blake2b(repr(self.path).encode(), digest_size=16).digest()
        return np.random.default_rng(int.from_bytes(digest))


def key_data(rng: np.random.Generator, *shape: int) -> np.ndarray:
    """Raw keys for compiled code. Splitting JAX keys on the host would compile."""
    return rng.bit_generator.random_raw((*shape, 1)).view(np.uint32)


def as_key(data: Tree) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def is_key(array: Array | jax.ShapeDtypeStruct) -> bool:
    return not isinstance(array.dtype, np.dtype)
