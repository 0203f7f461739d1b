"""The data that a site's terms are computed from."""

from collections.abc import Iterable

import numpy as np

from numpyro_mgp.compute.seeds import is_key
from numpyro_mgp.compute.tracing import Program


def constants_by_output(program: Program) -> list[list[np.ndarray]]:
    """For each output, the constants that its operations read, in the order of the program."""
    graph = program.graph
    known = {**graph.literals, **dict(zip(graph.data, program.data, strict=True))}
    known = {v: np.asarray(x) for v, x in known.items() if not is_key(x)}
    makers = {v: index for index, op in enumerate(graph.ops) for v in op.outputs}

    def constants(output: int) -> list[np.ndarray]:
        seen, waiting = set(), [output]
        while waiting:
            if (index := makers.get(waiting.pop())) is not None and index not in seen:
                seen.add(index)
                waiting += graph.ops[index].inputs
        read = [output, *(v for index in sorted(seen) for v in graph.ops[index].inputs)]
        return [known[v] for v in read if v in known]

    return list(map(constants, graph.outputs))


def varied(arrays: Iterable[np.ndarray]) -> list[np.ndarray]:
    """Those that hold more than one value, each once."""
    return [x for x in {id(x): x for x in arrays}.values() if x.size > 1 and (x != x.flat[0]).any()]


def columns(arrays: Iterable[np.ndarray], length: int, rows: slice = slice(None)) -> np.ndarray:
    """Some rows of every array that has an axis of this length, side by side."""
    tables = [np.moveaxis(x, x.shape.index(length), 0)[rows] for x in arrays if length in x.shape]
    tables = [table.reshape(len(table), -1).astype(np.float32) for table in tables]
    return np.concatenate([np.empty((len(range(length)[rows]), 0), np.float32), *tables], axis=1)


def spaced(length: int) -> slice:
    """About a thousand rows, which tell columns apart as well as all would."""
    return slice(None, None, length // 1000 + 1)
