"""Split work into chunks, run those that no checkpoint holds, and put the results in order."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import jax
import numpy as np

from numpyro_mgp.compute.batching import concatenate
from numpyro_mgp.compute.jax_internals import chosen_device
from numpyro_mgp.compute.precision import PrecisionError
from numpyro_mgp.compute.runtime import (
    Device,
    current_device,
    float_dtype,
    on_accelerator,
    parallel_map,
    progress,
)
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import DataError, check_count, collected_warnings, warn
from numpyro_mgp.jobs.checkpoint import Checkpoint
from numpyro_mgp.jobs.remote import AnyExecutor, Remote, check_executor

# What a stage works on, such as a sampler and its job. A worker makes its own from a recipe.
Subject: TypeAlias = Any
# From a list of items to dicts of arrays by item.
Batch = Callable[[list[int]], Tree]
# Makes a batch function, once in each place, from a subject and a context.
Stage = Callable[[Subject, Tree], Batch]

_NUM_CHUNKS = 50  # enough to balance workers, and few enough that each is worth a file


@dataclass(frozen=True, eq=False)
class Placement:
    """The options that say where work runs and is saved. None of them changes a result."""

    executor: AnyExecutor | None = None
    checkpoint: str | os.PathLike[str] | None = None
    chunk_size: int | None = None
    devices: Sequence[Device] | None = None

    def __post_init__(self) -> None:
        if self.executor is not None:
            check_executor(self.executor)
        if self.chunk_size is not None:
            check_count("chunk_size", self.chunk_size)
        if not isinstance(self.checkpoint, str | os.PathLike | None) or self.checkpoint == "":
            raise DataError(f"`checkpoint` is {self.checkpoint!r}. Pass the path of a folder.")
        if self.devices is None:
            return
        kinds = set(map(type, self.devices)) if isinstance(self.devices, Sequence) else None
        if kinds != {jax.Device} or self.executor is not None:
            raise DataError(
                "Pass `devices` as a list such as `jax.devices()`, and without an `executor`, "
                "whose workers each use their own default device."
            )

    @contextmanager
    def open(
        self, recipe: Callable[[], Subject], identity: Mapping[str, str], progress_bar: bool | None
    ) -> Iterator["Tasks"]:
        """``recipe`` makes the stages' subject again, on another worker or device."""
        store = None if self.checkpoint is None else Checkpoint.open(self.checkpoint, identity)
        with ExitStack() as stack:
            remote, replicas = None, []
            if self.executor is not None:
                remote = stack.enter_context(Remote.open(self.executor, recipe))
            # CPU devices share the cores that threads already fill, and each compiles anew.
            elif self.devices or (on_accelerator() and chosen_device() is None):
                for device in self.devices or jax.local_devices():
                    is_here = device == current_device()
                    with jax.default_device(device):
                        replicas.append((device, None if is_here else recipe()))
            try:
                yield Tasks(progress_bar, self.chunk_size, store, remote, replicas)
            except PrecisionError:
                if store and float_dtype() != np.float64:
                    store.release()
                raise


@dataclass(frozen=True)
class Tasks:
    progress_bar: bool | None = None
    chunk_size: int | None = None
    checkpoint: Checkpoint | None = None
    remote: Remote | None = None
    replicas: Sequence[tuple[Device, Subject]] = ()  # each subject holds its device's data

    def once(self, name: str, compute: Callable[[], Tree]) -> Tree:
        """Dicts of arrays that are computed here, and saved with the warnings that they gave."""
        if self.checkpoint is None:
            return compute()
        saved = self.checkpoint.read(name)
        if not saved:
            with collected_warnings() as messages:
                saved = [{"value": compute(), "warnings": messages}]
            self.checkpoint.write(name, "all", saved[0])
        for message in saved[0]["warnings"]:
            warn(message)
        return saved[0]["value"]

    def map(
        self,
        label: str,
        stage: Stage,
        subject: Subject,
        context: Tree,
        items: Sequence[int],
        batch_size: int = 1,
        threads: bool = True,
    ) -> Tree:
        """Dicts of arrays by item, for ascending ``items``.

        An item's result may depend on its index, the subject and the context alone. The
        context, also dicts of arrays, is sent to each worker and names the saved results.

        Args:
            batch_size: the most items that the stage takes in one call.
            threads: whether this process may run several chunks at once.
        """
        store = self.checkpoint
        name = store.name(label, context) if store else ""
        parts = store.read(name) if store else []

        size = self.chunk_size or batch_size * -(-len(items) // (batch_size * _NUM_CHUNKS))
        label += f", {size} at a time" if 1 < size < len(items) else ""

        def keep(part: dict[str, Tree]) -> None:
            if store:
                store.write(name, f"{part['items'][0]}-{part['items'][-1]}", part)
            parts.append(part)

        def missing() -> list[list[int]]:
            done = {item for part in parts for item in part["items"].tolist()}
            rest = [item for item in items if item not in done]
            return [rest[i : i + size] for i in range(0, len(rest), size)]

        prepare = partial(_prepare, stage, context, batch_size)
        if self.remote and (chunks := missing()):
            try:
                results = self.remote.map(prepare, chunks)
                for part in progress(results, label, len(chunks), self.progress_bar):
                    keep(part)
            except BrokenExecutor:
                warn(
                    "A worker died and the executor could not finish, so the rest runs in this "
                    "process. Check that its workers have enough memory.",
                    RuntimeWarning,
                )
        if chunks := missing():
            run = partial(self._run_here(prepare, subject, keep), chunks)
            parallel_map(run, range(len(chunks)), label, self.progress_bar, threads)
        held, first = np.unique(np.concatenate([p["items"] for p in parts]), return_index=True)
        order = first[np.isin(held, items)]
        return jax.tree.map(lambda x: x[order], concatenate([p["results"] for p in parts]))

    def _run_here(
        self, prepare: Callable[[Subject], Batch], subject: Subject, keep: Callable[[Tree], None]
    ) -> Callable[[list[list[int]], int], None]:
        """Runs and keeps one of some chunks, on the devices in turn."""
        places = []
        for device, replica in self.replicas or [(chosen_device(), None)]:
            with jax.default_device(device):
                places.append((device, prepare(replica or subject)))

        def run(chunks: list[list[int]], index: int) -> None:
            device, run_chunk = places[index % len(places)]
            with jax.default_device(device):
                keep(run_chunk(chunks[index]))

        return run


def _prepare(stage: Stage, context: Tree, size: int, subject: Subject) -> Batch:
    run_batch = stage(subject, context)

    def run_chunk(items: list[int]) -> dict[str, Tree]:
        batches = [run_batch(items[i : i + size]) for i in range(0, len(items), size)]
        return {"items": np.array(items), "results": concatenate(batches)}

    return run_chunk
