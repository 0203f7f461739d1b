"""Time every method and engine beside its baseline, and print the table of docs/benchmarks.md.

Usage: python tests/benchmarks/run.py [headline, or a regular expression for the rows to run]
"""

import re
import sys

import calibration
import engines
import harness
import numpy as np
import posteriors
import prediction

CASES = [*posteriors.CASES, *engines.CASES, *calibration.CASES, *prediction.CASES]
COLUMNS = ["Job", "First", "Repeat", "GB", "Baseline", "First", "Repeat", "GB", "Speed-up", "Gap"]
# Matched against a job's name, then " | ", then its baseline's.
HEADLINE = "|".join(
    [
        r"^BayesBag, (ACTG175|logistic|Poisson|hierarchical).* \| BlackJAX",
        r"^Bayes, (ACTG175|logistic 10000x50|Poisson 100000x10) \| BlackJAX",
        r"^Bayes(Bag)?, linear 1000000x20",
        r"^bMGP, (Poisson 1000x10|logistic 10000x50) \|",
        r"^compare, ACTG175",
        r"^GPC.*random walk",
    ]
)


def number(x):
    return "–" if np.isnan(x) else f"{x:.0f}" if x >= 10 else f"{x:.2g}"


def row(case):
    job = harness.measure(case.job, case.repeats)
    cells = [case.name, *map(number, job[:3])]
    if case.baseline is None:
        return cells + [""] * 6
    baseline = harness.measure(case.baseline, case.repeats)
    times = harness.at_equal_error(baseline, job)
    ratios = [theirs / ours for theirs, ours in zip(times, job[:2], strict=True)]
    speed = ", ".join(f"**{number(x)}**" if x < 2 else number(x) for x in ratios)
    figures = map(number, (*times, baseline.gigabytes))
    return [*cells, case.baseline_name, *figures, speed, harness.gap(baseline, job)]


if __name__ == "__main__":
    for cells in COLUMNS, ["---"] * len(COLUMNS):
        print("|", " | ".join(cells), "|")
    wanted = HEADLINE if sys.argv[1:] == ["headline"] else "".join(sys.argv[1:])
    for case in CASES:
        if re.search(wanted, f"{case.name} | {case.baseline_name}"):
            print("|", " | ".join(row(case)), "|", flush=True)
