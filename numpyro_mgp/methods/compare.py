"""All four posteriors of one model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import jax

from numpyro_mgp.compute.seeds import Seed
from numpyro_mgp.compute.sharing import sharing
from numpyro_mgp.data.call import Args, Argument, Kwargs
from numpyro_mgp.engines import Engine, Parametric, PosteriorPredictive
from numpyro_mgp.engines.engine_sampler import MODEL_OPTIONS
from numpyro_mgp.errors import DataError, ModelError, warn
from numpyro_mgp.fits.comparison import Fits
from numpyro_mgp.fits.inference_data import Fit, to_inference_data
from numpyro_mgp.functionals import Functional
from numpyro_mgp.jobs.draws import Draws
from numpyro_mgp.methods.bag import Bagged, bag
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.methods.mgp import MGP, AnyEngine
from numpyro_mgp.model.finished_run import own_arguments
from numpyro_mgp.model.kernels import ModelOrKernel

# Each martingale posterior, and the posterior that `PosteriorPredictive` has the law of.
_TWINS = {"bMGP": "BayesBag", "MGP": "Bayes"}


@dataclass(frozen=True, eq=False)
class Comparison:
    """What `compare` returns."""

    bayes_bag: Bagged
    martingale: MGP
    fallback: MGP | None

    def run(self, rng_key: jax.Array, /, *args: Argument, **kwargs: Argument) -> Fits:
        """Fit Bayes, BayesBag, MGP and bMGP.

        BayesBag runs first, and an error from it is raised. After that no error loses a
        finished fit: a method that fails, and has no fallback, is left out with a
        `ReliabilityWarning` that gives its error.

        Args:
            rng_key: one JAX random key.
            *args, **kwargs: the model's own arguments.

        Returns:
            A dict of ArviZ InferenceData, by "Bayes", "BayesBag", "MGP" and "bMGP".

        Example:
            >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
            >>> def model(y):
            ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
            ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
            >>> fits = compare(model, num_bags=20).run(jax.random.key(0), np.linspace(0, 3, 40))
            >>> list(fits), fits["bMGP"].posterior.attrs["engine"]
            (['Bayes', 'BayesBag', 'MGP', 'bMGP'], 'Parametric')
        """
        arguments = own_arguments(getattr(self.bayes_bag.method, "model", None), args, kwargs)
        with sharing():
            return self._fits(Seed.from_key(rng_key), *arguments)

    def _fits(self, seed: Seed, args: Args, kwargs: Kwargs) -> Fits:
        bayes = self.bayes_bag.method
        # In each pair the bagged fit goes first, since it refuses more models.
        draws = {"BayesBag": _in_own_folder(self.bayes_bag).sample(seed, args, kwargs)}
        fits = {"BayesBag": self._labelled(draws["BayesBag"])}
        bagged = _in_own_folder(replace(self.bayes_bag, method=self.martingale))
        failures: dict[str, Exception] = {}
        plain, martingale = (partial(x.sample_as, bagged.design) for x in (bayes, self.martingale))
        for name, sample in (("Bayes", plain), ("bMGP", bagged.sample), ("MGP", martingale)):
            if self.fallback and "bMGP" in failures:  # one engine for both keeps them comparable
                failures[name] = failures["bMGP"]
                continue
            try:
                draws[name] = sample(seed, args, kwargs)
                fits[name] = self._labelled(draws[name])
            except Warning:  # the user has asked for these to be raised
                raise
            except Exception as error:
                failures[name] = error
        for name, failure in failures.items():
            is_refusal = isinstance(failure, ModelError | DataError)
            cause = str(failure) if is_refusal else f"{type(failure).__name__}: {failure}"
            if self.fallback and _TWINS.get(name) in fits:
                labels = self.fallback.labels(name == "bMGP")
                copy = draws[_TWINS[name]].with_attrs(**labels, engine_reason=cause)
                fits[name] = self._labelled(copy)
                if not isinstance(failure, ModelError):
                    warn(f"{name} failed, so it is a copy of {_TWINS[name]}. {cause}")
            else:
                warn(f"{name} failed, and is left out of the fits. {cause}")
        return Fits({k: fits[k] for k in ("Bayes", "BayesBag", "MGP", "bMGP") if k in fits})

    def _labelled(self, draws: Draws) -> Fit:
        bayes = self.bayes_bag.method
        return to_inference_data(draws, self.bayes_bag.num_chains, bayes.coords, bayes.dims)


def _in_own_folder(bagged: Bagged) -> Bagged:
    if (checkpoint := bagged.placement.checkpoint) is None:
        return bagged
    folder = Path(checkpoint, bagged.method.labels(True)["method"])
    return replace(bagged, placement=replace(bagged.placement, checkpoint=folder))


def compare(
    model: ModelOrKernel,
    engine: AnyEngine | None = None,
    functional: Functional | Sequence[Functional] | None = None,
    *,
    log_likelihood: bool = False,
    **bag_options: Any,
) -> Comparison:
    """Bayes, BayesBag, MGP and bMGP for one model, in one shape.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one. Or a finished ``MCMC``,
            whose draws are the Bayes fit, and whose arguments ``run`` takes if it is given none.
        engine: by default `Parametric`, or `PosteriorPredictive` where that refuses, which
            makes MGP and bMGP copies of Bayes and BayesBag. The posterior's ``engine``
            attribute says which, and ``engine_reason`` why. An engine that you name has no
            fallback.
        functional: a function of the population, or a list of them.
        log_likelihood: whether to store what ``az.loo`` and `oob_score` need.
        **bag_options: any of `bag`'s: ``num_bags`` and ``draws_per_bag``, whose product is
            the draws of every fit; ``weights``, ``size``, ``groups``, ``strata``,
            ``block_size`` and the others that say what is resampled; ``executor``,
            ``checkpoint``, ``chunk_size`` and ``devices``; ``data_sites``, ``global_sites``,
            ``coords``, ``dims`` and ``progress_bar``.

    Returns:
        A method whose ``run(rng_key, *args, **kwargs)`` gives a dict of the four fits.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> fits = mgp.compare(model, num_bags=20).run(jax.random.key(0), np.linspace(0, 9, 40))
        >>> sd = {name: float(fit.posterior["mu"].std()) for name, fit in fits.items()}
        >>> sd["bMGP"] > sd["MGP"]  # the model understates the noise
        True
    """
    plain = Bayes(model, functional=functional, log_likelihood=log_likelihood)
    bagged = bag(plain, **bag_options)
    bayes = replace(bagged.method, num_samples=bagged.num_bags * bagged.draws_per_bag)
    names = ["num_samples", "progress_bar", *(() if isinstance(engine, Engine) else MODEL_OPTIONS)]
    options = {name: getattr(bayes, name) for name in names}
    martingale = MGP(engine or Parametric(model), functional, **options)
    fallback = None if engine else replace(martingale, engine=PosteriorPredictive(model))
    return Comparison(replace(bagged, method=bayes), martingale, fallback)
