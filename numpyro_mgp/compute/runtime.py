"""Compile functions, and keep every core busy with them."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from tqdm import tqdm

from numpyro_mgp.compute.jax_internals import calls_batched_lapack, chosen_device
from numpyro_mgp.compute.seeds import is_key
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import collected_warnings, warn

Item = TypeVar("Item")
Result = TypeVar("Result")
# A `jax.Device`, which is not a type that a checker can read.
Device: TypeAlias = Any

_NUM_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
# In JAX 0.10, batched LAPACK calls wait for XLA's threads, and deadlock if they fill them.
_CAN_DEADLOCK = jax.__version_info__ < (0, 12)
_free_cores = threading.Semaphore(max((_NUM_CORES or 1) // 2, 1))
_worker = threading.local()
_LONG = 10_000
_LOG_SECONDS = 60


def float_dtype() -> np.dtype:
    """The precision that the user's JAX settings ask for."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64))


def current_device() -> Device:
    chosen = chosen_device()
    return chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]


def on_accelerator() -> bool:
    return current_device().platform != "cpu"


def full_precision() -> AbstractContextManager[object]:
    """A GPU would otherwise round the inputs of float32 matrix products to three digits.

    A CPU never does, and the setting makes its products several times slower.
    """
    return jax.default_matmul_precision("highest") if on_accelerator() else nullcontext()


@contextmanager
def settings(x64: bool) -> Iterator[None]:
    """For another thread or process: the run's precision, and the promotion that our code needs."""
    with (
        jax.enable_x64(x64),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def jit(fn: Callable[..., Tree], level: int = 1, **options: Any) -> Callable[..., Tree]:
    """Levels above 1 take up to three times as long to compile, and run little faster."""
    return jax.jit(fn, compiler_options={"xla_backend_optimization_level": level}, **options)


def call_compiled(fn: Callable[..., Tree], *args: Tree, **kwargs: Tree) -> Tree:
    """Call a jitted function for NumPy results."""
    is_risky = _CAN_DEADLOCK and not on_accelerator() and calls_batched_lapack(fn, args, kwargs)
    with off_turn(), _free_cores if is_risky else nullcontext(), full_precision():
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
    x64, device = float_dtype() == np.float64, chosen_device()
    turn = threading.Lock()

    def call(item: Item) -> tuple[Result, list[str]]:
        _worker.turn = turn
        # JAX's scoped settings are local to a thread.
        with turn, settings(x64), jax.default_device(device), collected_warnings() as held:
            return fn(item), held

    pool = ThreadPoolExecutor(_NUM_CORES)
    try:
        results = list(progress(pool.map(call, items), label, len(items), progress_bar))
    finally:
        pool.shutdown(cancel_futures=True)
    # Only this thread knows the caller's line, and whether warnings are being held back.
    for message in (message for _, held in results for message in held):
        warn(message)
    return [result for result, _ in results]


def progress(items: Iterable[Item], label: str, total: int, show: bool | None) -> Iterable[Item]:
    """With ``show=None`` the bar appears only once the loop has proved slow.

    A log keeps every state of a bar that a screen would overwrite, so it gets few of them.
    """
    is_notebook = type(sys.stderr).__module__.startswith("ipykernel")
    is_screen = is_notebook or getattr(sys.stderr, "isatty", bool)()
    delay, interval = (2, 0.1) if is_screen else (_LOG_SECONDS, _LOG_SECONDS)
    return tqdm(
        items,
        label,
        total,
        leave=None,
        mininterval=interval,
        maxinterval=max(interval, 10),
        disable=show is False,
        delay=0 if show else delay,
    )
