"""Digests that tell whether two runs, in any processes, had the same model and data."""

import re
from collections.abc import Iterator, Mapping, Set
from dataclasses import fields, is_dataclass
from functools import lru_cache, partial
from hashlib import sha256
from types import CodeType
from typing import Any

import jax
import numpy as np

from numpyro_mgp.compute.jax_internals import Jaxpr, bodies
from numpyro_mgp.compute.precision import require_precision
from numpyro_mgp.compute.seeds import is_key
from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.graph import Graph, from_jaxpr
from numpyro_mgp.errors import DataError


def digest(value: object) -> str:
    result = sha256()
    for piece in _pieces(value):
        result.update(f"{piece};".encode() if isinstance(piece, str) else piece)
    return result.hexdigest()[:16]


def split_programs(*programs: Program) -> tuple[object, object]:
    """What programs compute, with constants such as a prior's scale, and their arrays."""
    code = [(_code(p.graph), [x for x in p.data if not x.ndim]) for p in programs]
    return code, [x for p in programs for x in p.data if x.ndim]


def check_same(saved: Mapping[str, str], ours: Mapping[str, str], what: str, remedy: str) -> None:
    require_precision(saved.get("precision"))
    # Older records lack the precision, and the settings include it.
    names = [name for name in {**ours, **saved} if name != "precision"]
    if differing := [name for name in names if saved.get(name) != ours.get(name)]:
        versions = " Another version of JAX or NumPyro counts too." * ("model" in differing)
        raise DataError(
            f"{what} differs from this run in its {' and '.join(differing)}.{versions} {remedy}"
        )


def _pieces(value: Any) -> Iterator[Any]:
    if isinstance(value, np.ndarray | jax.Array) and value.dtype != object:
        array = np.asarray(jax.random.key_data(value) if is_key(value) else value, order="C")
        yield from (f"{array.dtype}{array.shape}", array.reshape(-1).view(np.uint8))
    elif isinstance(value, Mapping):
        yield from _pieces(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield str(len(value))
        for item in value:
            yield from _pieces(item)
    elif isinstance(value, partial):
        yield from _pieces((value.func, value.args, value.keywords))
    elif isinstance(value, Set):
        yield from _pieces(sorted(map(str, value)))
    elif isinstance(value, CodeType):
        yield from _pieces((value.co_code, value.co_names, value.co_consts))
    elif is_dataclass(value):
        yield from _pieces([getattr(value, field.name) for field in fields(value)])
    else:
        yield getattr(value, "__qualname__", None) or re.sub(r" at 0x\w+", "", str(value))


@lru_cache(maxsize=64)
def _code(graph: Graph) -> str:
    code = jax.make_jaxpr(graph.evaluate)(graph.types(graph.data), graph.types(graph.inputs))
    rules = (inner.derivative for op in graph.ops for inner in op.walk())
    return digest((_text(code), _inner_data(graph), *((_text(x), x.consts) for x in rules if x)))


def _text(code: Jaxpr) -> str:
    # The precision of products, and so the layout, differs between a CPU and a GPU.
    return re.sub(r" at 0x\w+|precision=\(.*?\)|\s", "", str(code))


def _inner_data(graph: Graph) -> list[Any]:
    """The constants within loops and branches, which the text abbreviates."""
    inner = (from_jaxpr(body) for op in graph.ops for body in bodies(op.params))
    return [(data, _inner_data(body)) for body, data in inner]
