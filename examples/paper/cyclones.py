"""Are the strongest North Atlantic cyclones getting stronger?

The data are those of Elsner, Kossin and Jagger (2008), Nature 455, 92–95. Pass the file
globalTCmax4.txt from https://myweb.fsu.edu/jelsner/temp/Data.html, or a CSV file of the
North Atlantic storms with the columns Year and WmaxST.

Usage: python examples/paper/cyclones.py FILE [figure.png]
"""

import sys

import jax
import pandas as pd

import numpyro_mgp as mgp
from numpyro_mgp.engines import QuantileRegression

LEVELS = [0.5, 0.75, 0.9, 0.95]
COLUMNS = ["Year", "WmaxST"]


def load(path):
    """Each North Atlantic storm's year, and its greatest wind speed in knots."""
    # Left to itself, pandas reads the basin "NA" as a missing value.
    options = {"keep_default_na": False, "skipinitialspace": True, "encoding": "utf-8-sig"}
    storms = pd.read_csv(path, sep=None, engine="python", **options)
    names = {name.lower(): name for name in [*COLUMNS, "Basin"]}
    storms = storms.rename(columns=lambda x: names.get(x.strip().lower(), x))
    storms = storms[(storms != "").any(axis=1)]
    if not set(COLUMNS) <= set(storms):
        raise ValueError(f"The first line of {path} names {list(storms)}, but needs {COLUMNS}.")
    if "Basin" in storms:
        storms = storms[storms["Basin"] == "NA"]
    if storms.empty:
        raise ValueError(f'{path} has no storms in basin "NA". Was that saved as a blank?')
    values = storms[COLUMNS].apply(pd.to_numeric, errors="coerce")
    if len(bad := storms.loc[values.isna().any(axis=1), COLUMNS]):
        raise ValueError(f"Give these rows of {path} numbers such as 37.5:\n{bad.head()}")
    return values[["Year"]], values["WmaxST"]


def analyse(rng_key, year, wind):
    published = {"start": "quartiles", "num_permutations": 10}
    exact = QuantileRegression(LEVELS, **published)
    shortcut = QuantileRegression(LEVELS, **published, exact_steps=0, frozen_tail=True)
    methods = {
        "QMP": mgp.MGP(exact, horizon=5000, tail=False, num_samples=10_000),
        "QMP-GP": mgp.MGP(shortcut, horizon=0, num_samples=10_000),
        "default": mgp.MGP(QuantileRegression(LEVELS), num_samples=10_000),
    }
    fits = {}
    for name, method in methods.items():
        fits[name] = method.run(rng_key, year, wind)
        fits[f"bagged {name}"] = mgp.bag(method, 50, 20).run(rng_key, year, wind)
    return fits


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    fits, trend = analyse(jax.random.key(0), *load(sys.argv[1])), {"coefficient": ["Year"]}
    table = mgp.summary(fits, coords=trend)[
        ["mean", "sd", "lower", "upper", "mcse_mean", "mcse_sd"]
    ]
    print("The trend in wind speed, in knots a year", table.round(3).to_string(), sep="\n")
    if len(sys.argv) > 2:
        mgp.plot_intervals(fits, coords=trend).savefig(sys.argv[2], dpi=110)
