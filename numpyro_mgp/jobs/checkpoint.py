"""A folder of netCDF files that hold the finished parts of one run."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import xarray as xr

from numpyro_mgp.errors import DataError
from numpyro_mgp.jobs.identity import check_same, digest
from numpyro_mgp.runtime import off_turn

FORMAT_VERSION = 1
_MANIFEST = "checkpoint.nc"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    identity: Mapping[str, str]

    @classmethod
    def open(cls, folder: str | os.PathLike[str], identity: Mapping[str, str]) -> "Checkpoint":
        path = Path(folder).expanduser()
        try:
            path.mkdir(parents=True, exist_ok=True)
            if not (path / _MANIFEST).exists():
                _write(path / _MANIFEST, dict(identity))
        except OSError as error:
            raise DataError(f"`checkpoint` cannot be written ({error}). Pass a folder.") from error
        remedy = "Run as before to resume it, or pass a new folder."
        check_same(_read(path / _MANIFEST), identity, f"The checkpoint in '{folder}'", remedy)
        return cls(path, identity)

    def name(self, label: str, context: Any) -> str:
        """Results are saved under all that they depend on, so stale ones are never read."""
        return f"{label.lower()}-{digest(context)}"

    def read(self, name: str) -> list[Any]:
        return list(map(_read, sorted(self.folder.glob(f"{self._stem(name)}.*.nc"))))

    def write(self, name: str, part: str, tree: Any) -> None:
        _write(self.folder / f"{self._stem(name)}.{part}.nc", tree)

    def _stem(self, name: str) -> str:
        return f"{digest(self.identity)[:8]}.{name}"


def _write(path: Path, tree: Any) -> None:
    """Arrays become variables, and the rest a JSON attribute that says where they go."""
    variables: dict[str, Any] = {}

    def encode(node: Any) -> Any:
        if isinstance(node, dict):
            return {"dict": {key: encode(value) for key, value in node.items()}}
        if isinstance(node, np.ndarray):
            # Arrays share their dimensions, each of which takes milliseconds to write.
            name = f"array_{len(variables)}"
            variables[name] = [f"axis_{i}_of_{n}" for i, n in enumerate(node.shape)], node
            return {"array": name}
        return node

    attrs = {"format_version": FORMAT_VERSION, "layout": json.dumps(encode(tree))}
    partial = path.with_name(f".{uuid4().hex}.partial")
    content = xr.Dataset(variables, attrs=attrs).to_netcdf(engine="h5netcdf")
    with off_turn(), partial.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)


def _read(path: Path) -> Any:
    try:
        dataset = xr.load_dataset(path, engine="h5netcdf")
        version, layout = dataset.attrs["format_version"], json.loads(dataset.attrs["layout"])
    except (OSError, KeyError, ValueError) as error:
        raise DataError(
            f"The checkpoint file '{path}' is damaged. Delete it, and its part will run again."
        ) from error
    if version != FORMAT_VERSION:
        raise DataError(
            f"The checkpoint file '{path}' has format version {version}, and this release "
            f"reads version {FORMAT_VERSION}. Upgrade numpyro_mgp, or pass a new folder."
        )

    def decode(node: Any) -> Any:
        if not isinstance(node, dict):
            return node
        if "array" in node:
            return dataset[node["array"]].values
        return {key: decode(value) for key, value in node["dict"].items()}

    return decode(layout)
