"""Compile functions, and keep every core busy with them."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from numpyro_mgp.compute.seeds import is_key

Item = TypeVar("Item")
Result = TypeVar("Result")

_NUM_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# In JAX 0.10, batched LAPACK calls wait for XLA's threads, and deadlock if they fill them.
_free_cores: Any = (
    nullcontext()
    if jax.__version_info__ >= (0, 12)
    else threading.Semaphore(max((_NUM_CORES or 1) // 2, 1))
)
_worker = threading.local()
_LONG = 10_000


def float_dtype() -> np.dtype:
    """The precision that the user's JAX settings ask for."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def current_device() -> Any:
    chosen = jax.default_device.value
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_accelerator() -> bool:
    return current_device().platform != "cpu"


def full_precision() -> Any:
    """A GPU would otherwise round the inputs of float32 matrix products to three digits.

    A CPU never does, and the setting makes its products several times slower.
    """
    return jax.default_matmul_precision("highest") if on_accelerator() else nullcontext()


def jit(fn: Callable[..., Any], level: int = 1, **options: Any) -> Any:
    """Levels above 1 take up to three times as long to compile, and run little faster."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": level}, **options)


def call_compiled(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a jitted function for NumPy results."""
    with off_turn(), nullcontext() if on_accelerator() else _free_cores, full_precision():
        result = jax.block_until_ready(fn(*args, **kwargs))
    return jax.tree.map(lambda x: x if is_key(x) else np.asarray(x), result)


@contextmanager
def off_turn(num_values: float = np.inf) -> Iterator[None]:
    """Let another thread take its turn, during work on long arrays that releases the GIL."""
    turn = getattr(_worker, "turn", None)
    if turn is None or num_values < _LONG:
        yield
        return
    _worker.turn = None
    turn.release()
    try:
        yield
    finally:
        turn.acquire()
        _worker.turn = turn


def parallel_map(
    fn: Callable[[Item], Result],
    items: Iterable[Item],
    label: str = "",
    progress_bar: bool | None = False,
    threads: bool = True,
) -> list[Result]:
    """Map over all cores. Compiled calls release the GIL, so threads are enough.

    Threads take turns at all but `off_turn` work. Left to compete for the GIL, they
    spend longer handing it over, at every small NumPy call, than working.
    """
    items = list(items)
    if not threads:  # each call may then use all the cores itself
        return list(progress(map(fn, items), label, len(items), progress_bar))
    if len(items) == 1 or hasattr(_worker, "turn"):  # the cores are then in use already
        return list(map(fn, items))
    x64, device = float_dtype() == np.float64, jax.default_device.value
    turn = threading.Lock()

    def call(item: Item) -> Result:
        _worker.turn = turn
        # JAX's scoped settings are local to a thread.
        with turn, jax.enable_x64(x64), jax.default_device(device):
            return fn(item)

    pool = ThreadPoolExecutor(_NUM_CORES)
    try:
        return list(progress(pool.map(call, items), label, len(items), progress_bar))
    finally:
        pool.shutdown(cancel_futures=True)


def progress(items: Iterable[Item], label: str, total: int, show: bool | None) -> Iterable[Item]:
    """With ``show=None`` the bar appears only once the loop has proved slow."""
    return tqdm(items, label, total, leave=None, disable=show is False, delay=0 if show else 2)
