import gc
import os

import matplotlib
import numpy as np
import pytest
from hypothesis import settings

# For the workers of xdist, which fill the cores already, and which hold millions of JAX's objects.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
gc.set_threshold(50_000, 20, 100)
matplotlib.use("Agg")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    """A test's own generator, so that its data do not depend on the tests before it."""
    return np.random.default_rng(0)


@pytest.fixture
def compilations():
    """The XLA compilations that happen during a test."""
    from jax import monitoring

    seen = []

    def listen(event, duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    monitoring.register_event_duration_secs_listener(listen)
    yield seen
    monitoring.unregister_event_duration_listener(listen)
