"""Which input values each output value of a program depends on.

This reads the program and its data, and evaluates nothing at any input. It follows indices,
masks and exact zeros value by value, so an index and a matrix of dummies give one answer,
and it sees through steps that have no derivative. Where an operation has no rule here, each
of its results depends on all of its operands: a dependence may be spurious, but none is missed.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import sparse

from numpyro_mgp.compute.tracing.program import Program
from numpyro_mgp.compute.tracing.propagation import Propagation, Tracked
from numpyro_mgp.compute.tracing.set_table import CONSTANT, SetTable

NOBODY, SEVERAL = -1, -2


@dataclass(frozen=True, eq=False)
class Dependence:
    """Output value i depends on input value j if ``matrix[pattern[i], j]``.

    Outputs and inputs are each flattened, and joined in the order of their leaves.
    """

    pattern: np.ndarray
    matrix: sparse.csr_array

    @classmethod
    def of(
        cls, program: Program, variables: Iterable[int] | None = None, sees_zeros: bool = True
    ) -> "Dependence":
        """On all the program's inputs, or on these ``variables`` among ``graph.inputs``.

        Without ``sees_zeros``, a value that a zero multiplies, or that ``where`` hides, counts too.
        """
        graph = program.graph
        sources = graph.inputs if variables is None else tuple(variables)
        table, stop = SetTable(sum(graph.avals[v].size for v in sources)), CONSTANT + 1
        inputs = dict.fromkeys(graph.inputs, Tracked(np.array(CONSTANT)))
        for v in sources:
            sets = np.arange(stop, stop := stop + graph.avals[v].size)
            inputs[v] = Tracked(sets.reshape(graph.avals[v].shape))
        outputs = Propagation(table, sees_zeros).run(graph, program.data, list(inputs.values()))
        pattern, sets = pd.factorize(np.concatenate([x.sets.ravel() for x in outputs]))
        return cls(pattern, table.matrix(sets))

    def take(self, outputs: np.ndarray | slice) -> "Dependence":
        """That of the masked or indexed outputs alone."""
        pattern, kept = pd.factorize(self.pattern[outputs])
        return Dependence(pattern, self.matrix[kept])

    def moved_by(self, inputs: np.ndarray) -> np.ndarray:
        """Which outputs depend on any of the masked inputs."""
        return (self.matrix @ inputs.astype(bool))[self.pattern]

    def moving(self, outputs: np.ndarray | slice) -> np.ndarray:
        """Which inputs any of the masked or indexed outputs depend on."""
        used = np.zeros(self.matrix.shape[0], bool)
        used[self.pattern[outputs]] = True
        return used @ self.matrix

    def output_owners(self, owners: np.ndarray) -> np.ndarray:
        """For each output, the one owner of its inputs, or else NOBODY or SEVERAL."""
        rows, columns = self._pairs
        return sole_owners(rows, owners[columns], self.matrix.shape[0])[self.pattern]

    def input_owners(self, owners: np.ndarray) -> np.ndarray:
        """For each input, the one owner of its outputs, or else NOBODY or SEVERAL."""
        rows, columns = self._pairs
        by_pattern = sole_owners(self.pattern, owners, self.matrix.shape[0])
        return sole_owners(columns, by_pattern[rows], self.matrix.shape[1])

    @cached_property
    def _pairs(self) -> tuple[np.ndarray, np.ndarray]:
        return self.matrix.nonzero()


def sole_owners(items: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Each item's owner, from pairs of them. Pairs with NOBODY are passed over."""
    items, owners = items[owners != NOBODY], owners[owners != NOBODY]
    result = np.full(count, NOBODY)
    result[items] = owners
    result[items[result[items] != owners]] = SEVERAL
    return result
