"""Random streams, threads and progress bars for the loops that run on the host."""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from numpyro_mgp.errors import DataError

Item = TypeVar("Item")
Result = TypeVar("Result")

# The type of one of `key_data`'s keys, for tracing.
KEY = jax.ShapeDtypeStruct((2,), np.uint32)
_worker = threading.local()


@dataclass(frozen=True)
class Seed:
    """A node in a tree of random streams: ``seed["bags", 7]`` is a child.

    A stream depends on the user's key and its own path alone, so the order in
    which threads run cannot change a result.
    """

    path: tuple[str | int, ...]

    @classmethod
    def from_key(cls, rng_key: Any) -> "Seed":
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


def as_key(data: Any) -> jax.Array:
    return jax.random.wrap_key_data(data, impl="threefry2x32")


def float_dtype() -> np.dtype:
    """The precision that the user's JAX settings ask for."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def parallel_map(
    fn: Callable[[Item], Result],
    items: Iterable[Item],
    label: str = "",
    progress_bar: bool | None = False,
) -> list[Result]:
    """Map over all cores. Compiled calls release the GIL, so threads are enough.

    Threads take turns at all but ``call_compiled``. Left to compete for the GIL, they
    spend longer handing it over, at every small NumPy call, than working.
    """
    items = list(items)
    x64, device = float_dtype() == np.float64, jax.default_device.value

    turn = threading.Lock()

    def call(item: Item) -> Result:
        _worker.turn = turn
        # JAX's scoped settings are local to a thread.
        with turn, jax.enable_x64(x64), jax.default_device(device):
            return fn(item)

    pool = ThreadPoolExecutor(_num_workers())
    try:
        return list(progress(pool.map(call, items), label, len(items), progress_bar))
    finally:
        pool.shutdown(cancel_futures=True)


def _num_workers() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    cores = len(affinity(0)) if affinity else os.cpu_count() or 1
    # In JAX 0.10, batched LAPACK calls wait for XLA's threads, and deadlock if they fill them.
    return cores if jax.__version_info__ >= (0, 12) else max(cores // 2, 1)


def progress(items: Iterable[Item], label: str, total: int, show: bool | None) -> Iterable[Item]:
    """With ``show=None`` the bar appears only once the loop has proved slow."""
    return tqdm(items, label, total, leave=None, disable=show is False, delay=0 if show else 2)


def call_compiled(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a jitted function for NumPy results, while another thread takes its turn."""
    turn = getattr(_worker, "turn", None)
    if turn:
        turn.release()
    try:
        result = jax.block_until_ready(fn(*args, **kwargs))
    finally:
        if turn:
            turn.acquire()
    return jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), result)


def is_key(array: Any) -> bool:
    return not isinstance(array.dtype, np.dtype)


def stack(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def chunks(total: int, size: int) -> list[np.ndarray]:
    """Indices in runs of one length, so that one compiled program serves them all.

    The last run repeats its final index; callers cut their results to ``total``.
    """
    return [
        np.minimum(np.arange(start, start + size), total - 1) for start in range(0, total, size)
    ]


def chunk_size(values_per_item: int) -> int:
    """How many items one compiled call takes, keeping its arrays to tens of MB."""
    return int(np.clip(2**22 // max(values_per_item, 1), 1, 250))
