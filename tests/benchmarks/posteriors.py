"""The four posteriors, on models from 100 to a million rows and 2 to 1000 parameters."""

import time
from functools import partial
from tempfile import TemporaryDirectory

import experts
import jax
import numpy as np
from applied_models import APPLIED
from harness import Answer, Case, by_batch, measure
from models import PROBLEMS
from numpyro.infer import MCMC, NUTS

import numpyro_mgp as mgp
from numpyro_mgp.engines import Parametric, PosteriorPredictive

METHODS = {
    "Bayes": mgp.Bayes,
    "BayesBag": mgp.bag,
    "Bayes by NUTS": lambda model: mgp.Bayes(NUTS(model)),
    "BayesBag by NUTS": lambda model: mgp.bag(NUTS(model)),
    "MGP": lambda model: mgp.MGP(Parametric(model)),
    "bMGP": lambda model: mgp.bag(mgp.MGP(Parametric(model))),
}
BY_HAND = ("logistic", "Poisson", "linear", "non-linear")
# Jobs that take minutes on two cores run with fewer bags, and only once.
FEWER_BAGS = {
    ("BayesBag", "network 200x5"): 40,
    ("BayesBag", "linear 5000x1000"): 20,
    ("bMGP", "linear 5000x1000"): 20,
}
# A bare model gets NUTS on the first three anyway, and NUTS takes many minutes on the last.
NOT_BY_NUTS = ("hierarchical", "network", "linear 5000", "linear 1000000")
WIDEST = "BayesBag, linear 5000x1000, 20 bags"
SLOW = ("linear", "Poisson 100000", "logistic 10000", "hierarchical", "network")


def job(name, make, variable="target", pick=lambda fit: fit):
    def prepare():
        model, X, y, _ = (PROBLEMS | APPLIED)[name]()
        method = make(model)
        return lambda seed: by_batch(pick(method.run(jax.random.key(seed), X, y)), variable)

    return prepare


def baseline(name, expert, *options):
    return lambda: expert(PROBLEMS[name](), *options)


def case(method, name):
    make, label, is_slow = METHODS[method], f"{method}, {name}", name.startswith(SLOW)
    if count := FEWER_BAGS.get((method, name)):
        label += f", {count} bags"
        make = partial(lambda make, model: mgp.bag(make(model).method, count), make)
    bags = 20 if is_slow else 100
    expert = {
        "Bayes": (experts.bayes,),
        "BayesBag": (experts.bayes_bag, bags),
        "MGP": (experts.martingale, None, 5 if name == "linear 5000x1000" else 100),
        "bMGP": (experts.martingale, bags, 5),
    }[method.removesuffix(" by NUTS")]
    # The baseline needs over 23 GB for a million rows, and has not been run on 1000 columns.
    if (name == "linear 1000000x20" and "MGP" not in method) or label == WIDEST:
        return Case(label, job(name, make), repeats=0)
    kind = "JAX by hand" if "MGP" in method else "BlackJAX"
    once = is_slow and not (name.startswith("logistic") or method == "MGP")
    return Case(label, job(name, make), baseline(name, *expert), kind, 0 if once else 3)


def numpyro_runs(problem, num_bags):
    """What most users write. `MCMC.run` compiles again on every call."""
    model, X, y, _ = problem
    options = {"num_warmup": 500, "num_samples": 5 if num_bags else 2000, "progress_bar": False}
    mcmc = MCMC(NUTS(model), **options)

    def one(seed, rows):
        mcmc.run(jax.random.key(seed), X[rows], y[rows])
        return np.asarray(mcmc.get_samples()["target"])

    def call(seed):
        draws = [one(seed, slice(None))]
        if not num_bags:
            return draws
        start, resamples = time.perf_counter(), np.random.default_rng(seed).integers
        draws = [one(seed * num_bags + i, resamples(len(y), size=len(y))) for i in range(num_bags)]
        return Answer(draws, time.perf_counter() - start)

    return call


def population_mean(nuts, positions):
    """The mean of a logistic model's outcome, under Dirichlet weights on the rows."""
    X, rng = np.asarray(nuts.data[0]), np.random.default_rng(0)
    weights = rng.standard_exponential((*positions.shape[:2], len(X)), np.float32)
    return np.sum(weights / (1 + np.exp(-positions @ X.T)), -1) / weights.sum(-1)


def all_four(problem):
    calls = [
        experts.bayes(problem),
        experts.bayes_bag(problem, 400),
        experts.martingale(problem, None, 100),
        experts.martingale(problem, 400, 5),
    ]
    return lambda seed: [call(seed) for call in calls][-1].draws


def from_cache(make):
    """A first call, after another process has filled JAX's persistent cache."""

    def prepare():
        folder = TemporaryDirectory()
        jax.config.update("jax_compilation_cache_dir", folder.name)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        measure(job(COUNTS, make), 0)
        return partial(lambda call, _, seed: call(seed), job(COUNTS, make)(), folder)

    return prepare


def with_checkpoint():
    model, X, y, _ = PROBLEMS[COUNTS]()

    def call(seed):
        with TemporaryDirectory() as folder:
            fit = mgp.bag(model, checkpoint=folder).run(jax.random.key(seed), X, y)
        return by_batch(fit, "target")

    return call


TRIAL, COUNTS, WIDE = "ACTG175", "Poisson 1000x10", "logistic 10000x50"
GROUPS = "hierarchical 1000x8"
CASES = [
    *(
        case(method, name)
        for method in METHODS
        for name in PROBLEMS
        if "MGP" not in method or name.startswith(BY_HAND)
        if "NUTS" not in method or not name.startswith(NOT_BY_NUTS)
    ),
    *(
        Case(
            f"{method}, {TRIAL}",
            job(TRIAL, METHODS[method]),
            baseline(TRIAL, numpyro_runs, n),
            k,
            1,
        )
        for method, n, k in [("Bayes", 0, "`MCMC.run`"), ("BayesBag", 12, "A loop of `MCMC.run`")]
    ),
    *(
        Case(f"{m}, {COUNTS}, cached", from_cache(METHODS[m]), repeats=0)
        for m in ("BayesBag", "bMGP")
    ),
    Case(f"BayesBag, {COUNTS}, checkpoint", with_checkpoint),
    Case(f"bMGP, {TRIAL}", job(TRIAL, METHODS["bMGP"])),
    Case("bMGP, mixture 1000", job("mixture 1000", METHODS["bMGP"])),
    Case(
        f"PosteriorPredictive mean, {WIDE}",
        job(WIDE, lambda m: mgp.MGP(PosteriorPredictive(m), mgp.functionals.mean()), "mean"),
        baseline(WIDE, experts.bayes, population_mean),
        "BlackJAX",
        1,
    ),
    Case(
        f"compare, {COUNTS}",
        job(COUNTS, mgp.compare, pick=lambda fits: fits["bMGP"]),
        baseline(COUNTS, all_four),
        "All four",
        1,
    ),
    Case(
        f"compare, {TRIAL}",
        job(TRIAL, mgp.compare, pick=lambda fits: fits["Bayes"]),
        baseline(TRIAL, numpyro_runs, 0),
        "`MCMC.run`",
        1,
    ),
    *(Case(f"BayesBag, {name}", job(name, mgp.bag), repeats=1) for name in APPLIED),
    *(
        Case(f"bMGP, {name}", job(name, METHODS["bMGP"]), repeats=0)
        for name in APPLIED
        if name.startswith(("Gamma", "ordinal"))
    ),
    Case(
        f"BayesBag mean, {GROUPS}",
        job(
            GROUPS, lambda m: mgp.bag(mgp.Bayes(m, functional=mgp.functionals.mean(name="average")))
        ),
        repeats=0,
    ),
]
