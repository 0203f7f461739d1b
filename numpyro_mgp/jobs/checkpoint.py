"""A folder of netCDF files that hold the finished parts of one run."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from uuid import uuid4

import h5netcdf
import h5py
import numpy as np

from numpyro_mgp.compute.runtime import off_turn
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.errors import DataError
from numpyro_mgp.jobs.identity import check_same, digest

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.nc"
_STORED = {"b": np.int8, "U": h5py.string_dtype()}  # for the kinds that netCDF lacks


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    identity: Mapping[str, str]

    @classmethod
    def open(cls, folder: str | os.PathLike[str], identity: Mapping[str, str]) -> "Checkpoint":
        path = Path(folder).expanduser()
        try:
            path.mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=path).close()
        except OSError as error:
            raise DataError(f"`checkpoint` cannot be written ({error}). Pass a folder.") from error
        if (path / _MANIFEST).exists():
            remedy = "Run as before to resume it, or pass a new folder."
            check_same(_read(path / _MANIFEST), identity, f"The checkpoint in '{folder}'", remedy)
        return cls(path, identity)

    def name(self, label: str, context: Tree) -> str:
        """Results are saved under all that they depend on, so stale ones are never read."""
        return f"{label.lower()}-{digest(context)}"

    def read(self, name: str) -> list[Tree]:
        return list(map(_read, sorted(self.folder.glob(f"{self._stem(name)}.*.nc"))))

    def write(self, name: str, part: str, tree: Tree) -> None:
        if not (manifest := self.folder / _MANIFEST).exists():
            _write(manifest, dict(self.identity))
        _write(self.folder / f"{self._stem(name)}.{part}.nc", tree)

    def release(self) -> None:
        """Leave the folder to this run's repeat in float64, whose parts have other names."""
        (self.folder / _MANIFEST).unlink(missing_ok=True)

    def _stem(self, name: str) -> str:
        return f"{digest(self.identity)[:8]}.{name}"


def _write(path: Path, tree: Tree) -> None:
    """Arrays become variables, and the rest a JSON attribute that says where they go."""

    def encode(node: Tree) -> Tree:
        if isinstance(node, dict):
            return {"dict": {key: encode(value) for key, value in node.items()}}
        if not isinstance(node, np.ndarray):
            return node
        # Arrays share their dimensions, each of which takes milliseconds to write.
        dims = {f"axis_{axis}_of_{size}": size for axis, size in enumerate(node.shape)}
        dataset.dimensions.update({k: n for k, n in dims.items() if k not in dataset.dimensions})
        name, dtype = f"array_{len(dataset.variables)}", _STORED.get(node.dtype.kind, node.dtype)
        dataset.create_variable(name, tuple(dims), dtype, node.astype(dtype))
        return {"array": name, "dtype": node.dtype.str}

    partial = path.with_name(f".{uuid4().hex}.partial")
    with partial.open("w+b") as file:
        # Not through xarray, which asks any running Dask cluster for a lock.
        with h5netcdf.File(file, "w") as dataset:
            dataset.attrs.update(format_version=FORMAT_VERSION, layout=json.dumps(encode(tree)))
        file.flush()
        with off_turn():
            os.fsync(file.fileno())
    partial.replace(path)


def _read(path: Path) -> Tree:
    def decode(node: Tree) -> Tree:
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return np.asarray(dataset[node["array"]][...]).astype(node["dtype"])
        return {key: decode(value) for key, value in node["dict"].items()}

    try:
        with h5netcdf.File(path, "r") as dataset:
            if (version := dataset.attrs["format_version"]) == FORMAT_VERSION:
                return decode(json.loads(dataset.attrs["layout"]))
    except (OSError, KeyError, ValueError) as error:
        raise DataError(
            f"The checkpoint file '{path}' is damaged. Delete it, and its part will run again."
        ) from error
    raise DataError(
        f"The checkpoint file '{path}' has format version {version}, and this release "
        f"reads version {FORMAT_VERSION}. Upgrade numpyro_mgp, or pass a new folder."
    )
