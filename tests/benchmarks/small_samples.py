"""Coverage with few or uneven units: bagging and `tighten`, beside CR1, CR2 and the jackknife.

Usage: python tests/benchmarks/small_samples.py FOLDER [data sets=1000] [pattern of cells]

Each cell's intervals are appended to a file in FOLDER, from which a stopped study resumes.
"""

import re
import sys
import warnings
import zlib
from itertools import product
from pathlib import Path

import jax
import numpy as np
import pandas as pd

import numpyro_mgp as mgp

sys.path.append(str(Path(__file__).parents[1]))
from few_clusters import draw, peer_intervals, regression

# The design, the number of units, and how many of them are treated.
DESIGNS = {
    "6 clusters": ("even", 6, 0),
    "10 clusters": ("even", 10, 0),
    "8 clusters, 4 treated": ("even", 8, 4),
    "30 clusters, 4 treated": ("even", 30, 4),
    "30 clusters, 3 treated": ("even", 30, 3),
    "15 uneven clusters": ("uneven", 15, 0),
    "15 strata of 2 clusters": ("paired", 30, 0),
    "leverage, 30 rows": ("leverage", 30, 0),
    "leverage, 100 rows": ("leverage", 100, 0),
}
CELLS = {
    f"{method} {family} {name}": (method, family, *design)
    for method, family, (name, design) in product(
        ["bMGP", "BayesBag"], ["normal", "logistic", "poisson", "mixed"], DESIGNS.items()
    )
    if (method == "bMGP" or family == "normal") and (family, design[0]) != ("mixed", "leverage")
} | {"bMGP poisson overdispersed, 200 rows": ("bMGP", "poisson", "overdispersed", 200, 0)}
METHODS = ["bagged", "tightened", "own", "CR1", "CR2", "jackknife"]


def replicate(name, index):
    """The ends of each 95% interval for the slope, less the truth."""
    method, family, design, count, treated = CELLS[name]
    rng = np.random.default_rng([zlib.crc32(name.encode()), index])
    x, group, stratum, y = draw(rng, design, count, family, treated)
    options = {"groups": group, "strata": stratum, "progress_bar": False}
    args = jax.random.key(index), x, family, group if family == "mixed" else None, y
    engines = [mgp.engines.Parametric(regression)] * (method == "bMGP")
    for engine in [*engines, regression]:  # as `compare` falls back
        try:
            fit = mgp.bag(engine, **options).run(*args)
            break
        except mgp.ModelError:
            if engine is regression:
                raise
    fits = {"bagged": fit, "tightened": mgp.tighten(fit, "b")}
    ends = {k: np.quantile(x.posterior["b"], [0.025, 0.975]) for k, x in fits.items()}
    ends |= peer_intervals(x, group, y, family)
    fell_back = fit.posterior.attrs["method"] != method
    return [fell_back, *np.ravel([ends[k] for k in METHODS]) - 0.5 * (design == "overdispersed")]


def summarise(rows):
    """A refused interval counts as a miss."""
    low, high = rows[:, 1::2].T, rows[:, 2::2].T
    lengths = dict(zip(METHODS, high - low, strict=True))
    covered = dict(zip(METHODS, np.mean((low < 0) & (high > 0), 1), strict=True))
    widest = np.maximum(lengths["jackknife"], lengths.pop("own"))
    cells = {k: f"{covered[k]:.3f} ({np.nanmedian(x):.2f})" for k, x in lengths.items()}
    ratio = np.nanmedian(lengths["tightened"]) / np.nanmedian(widest)
    return {"data sets": len(rows), **cells, "ratio": ratio, "fell back": rows[:, 0].mean()}


def main(folder, count=1000, pattern=""):
    Path(folder).mkdir(exist_ok=True)
    table = {}
    for name in filter(re.compile(pattern).search, CELLS):
        path = Path(folder, f"{name}.txt")
        with path.open("a", buffering=1) as file:
            for index in range(len(path.read_text().splitlines()), int(count)):
                with warnings.catch_warnings(action="ignore"):
                    np.savetxt(file, [replicate(name, index)], "%.6g")
        if path.stat().st_size:
            table[name] = summarise(np.loadtxt(path, ndmin=2))
    print(pd.DataFrame.from_dict(table, "index").round(2).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
