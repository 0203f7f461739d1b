"""Batches of one shape, so that one compiled program serves them all."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np

from numpyro_mgp.compute import runtime
from numpyro_mgp.compute.trees import Tree

Item = TypeVar("Item")


def stack(trees: list[Tree]) -> Tree:
    return jax.tree.map(lambda *leaves: np.stack(leaves), *trees)


def concatenate(trees: list[Tree]) -> Tree:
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


def padded(items: list[Item], size: int) -> list[Item]:
    return items + items[-1:] * (size - len(items))


def map_batch(fn: Callable[[Tree], Tree], batch: Tree) -> Tree:
    """Map within compiled code. On a CPU a loop compiles faster, and stays in the cache."""
    return jax.vmap(fn)(batch) if runtime.on_accelerator() else jax.lax.map(fn, batch)
