"""The martingale posterior."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from numpyro_mgp.data.call import Args, Kwargs
from numpyro_mgp.engines import Engine, Parametric, PosteriorPredictive
from numpyro_mgp.engines.engine_sampler import EngineSampler
from numpyro_mgp.errors import ModelError, check_count
from numpyro_mgp.functionals import Functional
from numpyro_mgp.jobs.draws import Attrs
from numpyro_mgp.jobs.sampler import Request, Sampler
from numpyro_mgp.methods.base import Method

AnyEngine = Parametric | PosteriorPredictive | Engine


@dataclass(frozen=True, eq=False)
class MGP(Method):
    """The martingale posterior: simulate the unseen rows, then read off the estimate.

    ``run(rng_key, *args, **kwargs)`` passes all after the key to the model or the engine, and
    returns ArviZ InferenceData. `bag` makes the bagged version.

    Args:
        engine: one from `mgp.engines`, or an `Engine` of your own.
        functional: a function of the completed population, or a list of them.
        horizon: the steps to simulate; by default the engine chooses.
        tail: whether to add the remaining steps, so that draws come from the limit.
            ``tail=False`` stops at ``horizon``, and needs it.
        record_paths: keep the estimates along each path, for `plot_paths`.
        num_samples: the paths, each of which gives one independent draw.
        log_likelihood: whether to store the terms that ``az.loo`` needs.
        data_sites: the observed sites that hold the rows, where `describe` shows others.
        global_sites: latent sites that all rows share, whatever `describe` shows.
            This option and the two before it need an engine with a model.
        coords, dims: ArviZ's labels. Plates name their own dimensions.
        progress_bar: by default, a bar appears once a stage has taken two seconds.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.MGP(mgp.engines.GaussianMean(), horizon=500, tail=False)
        >>> fit = method.run(jax.random.key(0), np.arange(21.0))
        >>> fit.posterior["mean"].shape, fit.posterior.attrs["horizon"]
        ((4, 500), 500)
    """

    engine: AnyEngine
    functional: Functional | Sequence[Functional] | None = None
    _: KW_ONLY
    horizon: int | None = None
    tail: bool = True
    record_paths: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if not isinstance(self.engine, AnyEngine):
            raise ModelError(
                f"`MGP` needs an engine, but got {self.engine!r}. Wrap a model as "
                "`Parametric(model)` or `PosteriorPredictive(model)`, or subclass `Engine`."
            )
        if self.horizon is not None:
            check_count("horizon", self.horizon, minimum=int(self.record_paths or not self.tail))

    def request(self) -> Request:
        return self._request(
            self.functional, horizon=self.horizon, tail=self.tail, record_paths=self.record_paths
        )

    def bind(self, request: Request, args: Args, kwargs: Kwargs) -> Sampler:
        if isinstance(self.engine, Engine):
            return EngineSampler.create(self.engine, request, args, kwargs)
        return self.engine.bind(request, args, kwargs)

    def labels(self, bagged: bool) -> Attrs:
        name = "bMGP" if bagged else "MGP"
        return {"method": name, "engine": type(self.engine).__name__, "tail": int(self.tail)}
