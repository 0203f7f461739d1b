"""What a call gives each row at a few fixed draws, and whether two calls agree but for rounding."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist

from numpyro_mgp.compute.runtime import float_dtype
from numpyro_mgp.compute.seeds import as_key
from numpyro_mgp.compute.tracing import Program, run
from numpyro_mgp.compute.trees import Array, Tree
from numpyro_mgp.fitting.preprocessing.rerun import (
    Filler,
    ModelTrace,
    Point,
    Rerun,
    Shape,
    numbers_in,
)
from numpyro_mgp.model.sites import Message, read_site

# Where sites that would be drawn are put, on the unconstrained scale. Zero would hide a slope.
_FILL, _OTHER_FILL = -0.4, 0.3


def rounding() -> float:
    """The relative error of one operation. Data often come to float64 with fewer digits."""
    return max(float(np.finfo(float_dtype()).eps), 1e-11)


class Entry(NamedTuple):
    """One array of a site, whose first axis is the draws."""

    values: np.ndarray
    noise: np.ndarray  # how far rounding the draw moves each

    def part(self, index: tuple[slice, ...]) -> "Entry":
        return Entry(self.values[index], self.noise[index])

    def like(self, other: "Entry") -> "Entry":
        """With axes added after the draws, as broadcasting would add them."""
        axes = tuple(range(1, 1 + other.values.ndim - self.values.ndim))
        return Entry(np.expand_dims(self.values, axes), np.expand_dims(self.noise, axes))

    def close(self, other: "Entry") -> np.ndarray:
        self, other = self.like(other), other.like(self)
        try:
            a, b = np.broadcast_arrays(self.values, other.values)
        except ValueError:
            return np.array(False)
        if a.dtype.kind != "f" and b.dtype.kind != "f":
            return a == b
        with np.errstate(invalid="ignore"):
            slack = 32 * rounding() * _largest(1.0 * b) + 4 * _largest(other.noise)
            return (np.abs(a - b) <= slack) | (a == b) | (np.isnan(a) & np.isnan(b))

    def equals(self, other: "Entry") -> bool:
        return bool(self.close(other).all())


def _largest(x: np.ndarray) -> np.ndarray:
    return np.abs(x).max(tuple(range(1, x.ndim)), initial=0, where=np.isfinite(x), keepdims=True)


class SiteReading(NamedTuple):
    kind: str  # "observed", "drawn", "fresh", "factor" or "deterministic"
    shape: Shape
    num_groups: int  # of a fresh site


@dataclass(frozen=True)
class Reading:
    """The arrays of every site but the latents that the fit supplies."""

    sites: Mapping[str, SiteReading]
    entries: Mapping[tuple[str, str], Entry]  # by site and path

    @classmethod
    def of(
        cls, trace: Callable[[Point], ModelTrace], rerun: Rerun, points: Sequence[Point]
    ) -> "Reading":
        sites = {}

        def read(point: Point) -> dict[tuple[str, str], Array]:
            arrays: dict[tuple[str, str], Array] = {}
            for name, msg in trace(point._replace(key=as_key(point.key))).items():
                if msg["type"] == "deterministic" or (
                    msg["type"] == "sample" and not rerun.is_shared(msg, point)
                ):
                    sites[name], parts = _describe(msg, rerun)
                    arrays |= {(name, path): x for path, x in numbers_in(parts)[0].items()}
            return arrays

        program = Program.trace(read, points[0])
        found = [[run(program, x) for x in (point, _jittered(point))] for point in points]
        entries = {}
        for key in found[0][0]:
            values, moved = (np.stack([pair[i][key] for pair in found]) for i in (0, 1))
            with np.errstate(invalid="ignore"):
                entries[key] = Entry(values, np.abs(1.0 * moved - values))
        return cls(sites, entries)

    @property
    def lengths(self) -> set[int]:
        """Those of the outcomes' axes."""
        kinds = "observed", "drawn", "factor"
        return {n for site in self.sites.values() if site.kind in kinds for n in site.shape}

    @property
    def groups(self) -> set[int]:
        return {site.num_groups for site in self.sites.values() if site.kind == "fresh"}

    @property
    def drawn(self) -> set[str]:
        return {name for name, site in self.sites.items() if site.kind == "drawn"}

    @property
    def undefined(self) -> set[str]:
        """The sites with NaN in their distribution."""
        laws = ((k, x) for (k, path), x in self.entries.items() if path.startswith(".law"))
        return {name for name, x in laws if np.isnan(x.values).any()}

    def essential(self, names: Iterable[str]) -> set[str]:
        """Without deterministic sites and scalar factors, which may well sum over the rows."""
        sums = {k for k, x in self.sites.items() if x.kind == "factor" and not x.shape}
        return set(names) - sums - {k for k, x in self.sites.items() if x.kind == "deterministic"}

    def summaries(self, start: "Reading") -> set[str]:
        """The deterministic sites that more rows did not lengthen."""
        sites = self.sites.items()
        return {k for k, x in sites if x.kind == "deterministic" and start.sites.get(k) == x}

    def unlike_start(self, start: "Reading") -> set[str]:
        """The sites whose first rows are not those of another reading."""
        return _differing(lambda whole, first: _head(whole, first).equals(first), self, start)

    def unlike_end(self, start: "Reading", end: "Reading") -> set[str]:
        """The sites at which the rows that follow ``start`` are not those of ``end``."""
        return _differing(lambda a, b, c: _tail(a, b, c).equals(c), self, start, end)

    def is_union_of(self, start: "Reading", end: "Reading") -> bool:
        return not self.essential(_differing(_is_union, self, start, end))

    def shares_start_with(self, other: "Reading") -> bool:
        return not all(a.essential(a.unlike_start(b)) for a, b in ((self, other), (other, self)))

    def has_law_of(self, other: "Reading") -> bool:
        """Whether the distributions agree, up to the first outcome that the other leaves out."""
        names = [k for k, site in other.sites.items() if site.kind in ("observed", "drawn")]
        last = next((i for i, k in enumerate(names) if k in other.drawn), len(names))
        keys = [k for k in self.entries if k[0] in names[: last + 1] and k[1].startswith(".law")]
        return all(other.entries[k].equals(self.entries[k]) for k in keys if k in other.entries)


def _differing(agree: Callable[..., bool], *readings: Reading) -> set[str]:
    """The sites with an array that a reading lacks, or that fails the test."""
    keys = {key for reading in readings for key in reading.entries}
    shared = keys.intersection(*(reading.entries for reading in readings))
    return {k[0] for k in keys if k not in shared or not agree(*(x.entries[k] for x in readings))}


def _head(entry: Entry, like: Entry) -> Entry:
    return entry.part(tuple(map(slice, like.values.shape))[: entry.values.ndim])


def _tail(entry: Entry, before: Entry, like: Entry) -> Entry:
    """What follows the rows of ``before``. Under a lag, ``like`` has only the last of them."""
    shapes = zip(*(x.values.shape for x in (entry, before, like.like(entry))), strict=False)
    starts = [0 if n == old else old if new == 1 else max(old, n - new) for n, old, new in shapes]
    return entry.part(tuple(slice(start, None) for start in starts))


def _is_union(whole: Entry, first: Entry, second: Entry) -> bool:
    """Whether an array holds two others in turn, or in an order of the model's own."""
    if _head(whole, first).equals(first) and _tail(whole, first, second).equals(second):
        return True
    a, b, c = (x.values.reshape(len(x.values), -1) for x in (whole, first, second))
    # Among few distinct values, as after a split at the median, the counts could agree by design.
    if a.shape[1] != b.shape[1] + c.shape[1] or 4 * len(np.unique(a[0])) <= a.shape[1] + 8:
        return False
    noise = whole.noise.reshape(a.shape)
    return Entry(np.sort(a), noise).equals(Entry(np.sort(np.hstack([b, c])), noise))


def filler(others: Mapping[str, Shape] | None = None) -> Filler:
    """Fixed values for drawn sites. Groups before the last ``others`` get another value.

    New rows that looked up the latents of any but their own groups would then change.
    """

    def fill(msg: Message, shape: Shape) -> Array:
        support = msg["fn"].support
        try:
            transform = dist.biject_to(support)
        except NotImplementedError:
            return support.feasible_like(jnp.ones(shape, int if support.is_discrete else float))
        values = transform(jnp.full(transform.inverse_shape(shape), _FILL))
        if not others or msg["name"] not in others:
            return values
        own = np.zeros(shape, bool)
        own[tuple(slice(-n, None) for n in others[msg["name"]])] = True
        return jnp.where(
            own, values, transform(jnp.full(transform.inverse_shape(shape), _OTHER_FILL))
        )

    return fill


def _describe(msg: Message, rerun: Rerun) -> tuple[SiteReading, Tree]:
    if msg["type"] == "deterministic":
        return SiteReading("deterministic", getattr(msg["value"], "shape", ()), 0), msg["value"]
    site = read_site(msg)
    parts = {"law": site.base, "mask": site.mask, "scale": site.scale}
    if isinstance(site.base, dist.Unit):
        return SiteReading("factor", site.shape, 0), parts
    if msg["is_observed"]:
        return SiteReading("observed", site.shape, 0), parts | {"value": site.value}
    if not rerun.is_fresh(msg):
        return SiteReading("drawn", site.shape, 0), parts
    sizes = [frame.size for frame in msg["cond_indep_stack"] if frame.name in rerun.fresh]
    return SiteReading("fresh", site.value.shape, [*sizes, *site.value.shape, 0][0]), parts


def _jittered(point: Point) -> Point:
    rng = np.random.default_rng(0)

    def jitter(x: np.ndarray) -> np.ndarray:
        factor = 1 + 4 * rounding() * rng.choice([-1, 1], np.shape(x))
        return (x * factor).astype(x.dtype) if x.dtype.kind == "f" else x

    return jax.tree.map(jitter, point)
