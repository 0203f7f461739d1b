"""The posterior with a learning rate on its likelihood."""

from dataclasses import dataclass, field, replace

from numpyro_mgp.errors import check_positive
from numpyro_mgp.jobs.draws import Attrs
from numpyro_mgp.jobs.sampler import Request
from numpyro_mgp.methods.bayes import Bayes


@dataclass(frozen=True, eq=False)
class Gibbs(Bayes):
    """The posterior in which every data term is multiplied by ``learning_rate``.

    A loss is a model whose data site is ``numpyro.factor(name, -loss)``, with a term for
    each row. The prior is left alone.

    Args:
        model: a NumPyro model, or a NUTS or HMC kernel that holds one.
        learning_rate: a positive number. `GPC` finds the one whose intervals cover.
        integrated: whether the rate multiplies each unit's marginal log likelihood, with its
            local latents integrated out, as `GPC`'s does.
        num_samples: the draws in all four chains together.
        functional: a function of the population, or a list of them. See `functionals`.
        log_likelihood: under `bag`, whether to store the scores for `oob_score`.
        num_warmup: the transitions that adapt each chain on the full data.
        burn_in: under `bag`, the transitions that start each bag; by default, five
            autocorrelation times. An audit lengthens one that is too short.
        data_sites: the sites that are data, where `describe` shows others: their names,
            lists of those that share rows, as in ``[["a"], ["b"]]``, or each one's row
            axis or axes, as in ``{"y": 0}``.
        global_sites: the latent sites that all units share, where `describe` shows
            them as local.
        coords: ArviZ's labels, by dimension. A plate names its own dimension.
        dims: ArviZ's dimensions, by variable.
        progress_bar: by default, a bar appears once a stage has taken two seconds.

    `run` returns InferenceData as for `Bayes`, with a ``learning_rate`` attribute.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def loss(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.factor("loss", -((y - mu) ** 2) / 2)
        >>> fit = mgp.Gibbs(loss, 0.25).run(jax.random.key(0), np.linspace(1, 3, 100))
        >>> mu = fit.posterior["mu"]
        >>> print(f"{mu.mean():.1f} ± {mu.std():.1f}")
        2.0 ± 0.2
    """

    learning_rate: float = 1.0
    integrated: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_positive("learning_rate", self.learning_rate)

    def request(self) -> Request:
        return replace(
            super().request(), learning_rate=self.learning_rate, integrated=self.integrated
        )

    def labels(self, bagged: bool) -> Attrs:
        return {
            "method": "bagged Gibbs" if bagged else "Gibbs",
            "learning_rate": self.learning_rate,
        }
