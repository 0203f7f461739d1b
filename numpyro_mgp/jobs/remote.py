"""Run chunks on a `concurrent.futures` executor or a Dask client.

Traced programs cannot be pickled, so a worker is sent a recipe and traces the model itself.
It keeps what it has made, and tasks then carry only the indices of their items.
"""

import pickle
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, CancelledError, Executor, as_completed
from contextlib import contextmanager
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias
from uuid import uuid4

import cloudpickle

from numpyro_mgp.compute.runtime import float_dtype, settings
from numpyro_mgp.errors import DataError, ModelError, collected_warnings

# A `concurrent.futures.Executor`, or a `distributed.Client`, whose package is optional.
AnyExecutor: TypeAlias = Any

_MAX_SENDS = 5

# In a worker: the subject and the stage of the latest two runs, by token.
_kept: dict[str, dict[str, Any]] = {"subject": {}, "stage": {}}
# NumPyro's handlers are shared by all threads, so one at a time may run a model.
model_lock = threading.RLock()


def check_executor(executor: AnyExecutor) -> None:
    if not isinstance(executor, Executor) and not _is_dask(executor):
        raise DataError(
            f"`executor` is {executor!r}. Pass a `concurrent.futures` executor or a Dask `Client`."
        )
    context = getattr(executor, "_mp_context", None)
    if context and context.get_start_method() == "fork":
        raise DataError(
            "`executor` forks its workers, and JAX deadlocks in a forked process. Pass "
            '`ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn"))`.'
        )


def _is_dask(executor: AnyExecutor) -> bool:
    return hasattr(executor, "scatter") and hasattr(executor, "get_executor")


@dataclass(frozen=True)
class Remote:
    executor: AnyExecutor
    recipe: Callable[[], Any]
    folder: Path
    x64: bool
    token: str = field(default_factory=lambda: uuid4().hex)
    _sent: dict[str, Any] = field(default_factory=dict)

    @classmethod
    @contextmanager
    def open(cls, executor: AnyExecutor, recipe: Callable[[], Any]) -> Iterator["Remote"]:
        with TemporaryDirectory(prefix="numpyro_mgp-") as folder:
            remote = cls(executor, recipe, Path(folder), float_dtype().itemsize == 8)
            try:
                yield remote
            finally:
                remote._sent.clear()  # so that a cluster may drop the data

    def map(self, prepare: Callable[[Any], Any], chunks: list[list[int]]) -> Iterator[Any]:
        """Each ``prepare(recipe())(chunk)``, in the order that they finish.

        Raises `BrokenExecutor` at the end if dying workers have left any undone.
        """
        executor, stage = self.executor, uuid4().hex
        pool, is_dask = executor, _is_dask(executor)
        if is_dask:
            pool = executor.get_executor(pure=False)
        fatal = import_module("distributed").KilledWorker if is_dask else ()
        has_killed = False
        for _ in range(_MAX_SENDS):
            parcels = *self._send(self.token, self.recipe), *self._send(stage, prepare)
            futures, lost = {}, []
            try:
                for chunk in chunks:
                    try:
                        futures[pool.submit(_run, self.x64, *parcels, chunk)] = chunk
                    except CancelledError:  # the data went with a worker since the last stage
                        lost.append(chunk)
                for future in as_completed(futures):
                    try:
                        yield future.result()
                    except CancelledError:  # Dask lost every worker that held the data
                        lost.append(futures[future])
                    except fatal:  # Dask has tried this chunk on several workers already
                        has_killed = True
            finally:
                for future in futures:
                    future.cancel()
            if not (chunks := lost):
                break
            self._sent.clear()
        if chunks or has_killed:
            raise BrokenExecutor

    def _send(self, token: str, value: Any) -> tuple[str, Any]:
        """A token, and what a worker reads the value from the first time that it meets it."""
        if token not in self._sent:
            try:
                content = cloudpickle.dumps(value)
            except (pickle.PicklingError, TypeError) as error:
                raise ModelError(
                    f"The model or its data cannot be sent to workers ({error}). Keep open "
                    "files, locks and clients out of what the model refers to."
                ) from error
            if _is_dask(self.executor):
                # Data need a worker to go to, and an adaptive cluster starts one only for a task.
                (first := self.executor.submit(int, pure=False)).exception()
                self._sent[token] = self.executor.scatter(content, broadcast=True, hash=False)
                first.release()
            else:  # which cannot address a worker, so all read one file
                self._sent[token] = self.folder / token
                self._sent[token].write_bytes(content)
        return token, self._sent[token]


def _run(x64: bool, token: str, recipe: Any, stage: str, prepare: Any, chunk: list[int]) -> Any:
    with settings(x64):
        # The caller has already given any warning that binding the model gives.
        with model_lock, collected_warnings():
            subject = _keep("subject", token, lambda: _load(recipe)())
            run_chunk = _keep("stage", stage, lambda: _load(prepare)(subject))
        return run_chunk(chunk)


def _keep(kind: str, token: str, make: Callable[[], Any]) -> Any:
    kept = _kept[kind]
    if token not in kept:
        for old in list(kept)[:-1]:
            del kept[old]
        kept[token] = make()
    return kept[token]


def _load(parcel: bytes | Path) -> Any:
    try:
        return pickle.loads(parcel.read_bytes() if isinstance(parcel, Path) else parcel)
    except FileNotFoundError as error:
        raise DataError(
            f"A worker cannot see {parcel!s}. For workers on other machines, use a Dask "
            "client, or set TMPDIR to a folder that they share."
        ) from error
    except (ImportError, AttributeError) as error:
        raise ModelError(
            f"A worker cannot import the model ({error}). Install its module on the workers, "
            "or define it in the main script or notebook."
        ) from error
