"""Sets of input values, each stored once and known by a number."""

import numpy as np
import pandas as pd
from scipy import sparse

# Two numbers stand for the empty set, since a product with an exact zero depends on nothing.
ZERO, CONSTANT = 0, 1
# Past this many members in one step, all of its sets become their union, which stays linear.
MAX_MEMBERS = 2**25


class SetTable:
    """Grows during one analysis. Input value j starts as set j + 2."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._salt = _salt(size)
        self._members = np.arange(size)
        self._edges = np.append([0, 0], np.arange(size + 1))
        self._numbers = dict(zip(self._salt.tolist(), range(2, size + 2), strict=True))

    def merge(self, sets: np.ndarray) -> np.ndarray:
        """The unions along the last axis."""
        rows = sets.reshape(-1, sets.shape[-1])
        first, inverse = distinct(rows)
        owners = np.repeat(np.arange(len(first)), rows.shape[1])
        united = self.unite(owners, rows[first].ravel(), len(first))
        if (united == united[0]).all():
            return np.broadcast_to(united[0], sets.shape[:-1])
        return united[inverse].reshape(sets.shape[:-1])

    def unite(self, owners: np.ndarray, sets: np.ndarray, count: int) -> np.ndarray:
        """For each of ``count`` owners, the union of its sets."""
        result = np.full(count, ZERO)
        result[owners[sets != ZERO]] = CONSTANT
        owners, sets = _unique_pairs(owners[sets > CONSTANT], sets[sets > CONSTANT])
        if not len(sets):
            return result
        starts, lengths = self._edges[sets], self._edges[sets + 1] - self._edges[sets]
        if lengths.sum() > MAX_MEMBERS and count > 1:
            result[owners] = self.unite(0 * owners, sets, 1)
            return result
        owners, members = _unique_pairs(
            np.repeat(owners, lengths), self._members[_ranges(starts, lengths)]
        )
        starts = np.flatnonzero(np.diff(owners, prepend=-1))
        result[owners[starts]] = self._number(members, starts)
        return result

    def matrix(self, sets: np.ndarray) -> sparse.csr_array:
        """A row for each of these sets, and a column for each input value."""
        starts, lengths = self._edges[sets], self._edges[sets + 1] - self._edges[sets]
        members = self._members[_ranges(starts, lengths)]
        parts = np.ones(len(members), bool), members, np.append(0, np.cumsum(lengths))
        return sparse.csr_array(parts, (len(sets), self.size))

    def _number(self, members: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The numbers of the sets that begin at ``starts``, of which the new ones are stored."""
        known, count = self._numbers, len(self._numbers) + 2
        digests = np.add.reduceat(self._salt[members], starts).tolist()
        numbers = np.array([known.setdefault(digest, len(known) + 2) for digest in digests])
        found, first = np.unique(numbers, return_index=True)
        new = first[found >= count]
        lengths, end = np.diff(starts, append=len(members))[new], int(self._edges[count])
        self._members = _appended(self._members, end, members[_ranges(starts[new], lengths)])
        self._edges = _appended(self._edges, count + 1, end + np.cumsum(lengths))
        return numbers


def distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """One index for each distinct row of whole numbers, and which of those each row equals."""
    inverse, keys = pd.factorize(rows.astype(np.uint64) @ _salt(rows.shape[1]))
    first = np.zeros(len(keys), int)
    first[inverse] = np.arange(len(rows))
    return first, inverse


def _salt(size: int) -> np.ndarray:
    """Sums of these tell collections apart, but for a chance near 2⁻⁶⁴."""
    return np.random.PCG64(0).random_raw(size)


def _unique_pairs(owners: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pairs = np.sort(owners.astype(np.int64) << 32 | values)
    pairs = pairs[np.diff(pairs, prepend=-1) > 0]
    return pairs >> 32, pairs & 0xFFFFFFFF


def _ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.repeat(starts - np.cumsum(lengths) + lengths, lengths) + np.arange(lengths.sum())


def _appended(buffer: np.ndarray, used: int, values: np.ndarray) -> np.ndarray:
    if used + len(values) > len(buffer):
        buffer = np.append(buffer[:used], np.zeros(used + 2 * len(values), buffer.dtype))
    buffer[used : used + len(values)] = values
    return buffer
