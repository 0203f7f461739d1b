"""A model with its local latents integrated out: global parameters, and one term for each unit."""

from dataclasses import dataclass, replace
from functools import cached_property

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_mgp.compute.tracing import Program
from numpyro_mgp.compute.tracing.dependence import NOBODY
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.model.probe import Probe
from numpyro_mgp.model.site_tables import Latent, SiteInfo
from numpyro_mgp.model.traced import TracedModel
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.integral import Integral
from numpyro_mgp.structure.owners import Structure
from numpyro_mgp.structure.rows import Rows, RowSite

# The two sites that stand for all that the integrals hold.
UNITS, _UNREAD = "(units)", "(latents without data)"


@dataclass(frozen=True, eq=False)
class Marginal:
    integral: Integral
    order: int

    @cached_property
    def structure(self) -> Structure:
        """Its rows are the whole model's units, so a bag's counts serve both."""
        whole, model = self.integral.structure, self._model()
        probe, each = Probe(model, whole.probe.position[self.integral.is_global]), whole.units.count
        owners = np.full(sum(x.size for x in model.terms.shapes.values()), NOBODY)
        owners[probe.slices[UNITS]] = np.arange(each)
        return replace(
            whole,
            observed=ObservedSites(probe, [UNITS]),
            rows=Rows({UNITS: RowSite((0,), 0, each)}, whole.units.strata, owners),
            units=replace(whole.units, of_row=np.arange(each)),
            priors={k: x for k, x in whole.priors.items() if k in model.latents},
            random_effects=[name for name in whole.random_effects if name in model.latents],
            parameter_owners=np.full(model.size, NOBODY),
            term_owners=owners,
        )

    def _model(self) -> TracedModel:
        integral, whole = self.integral, self.integral.structure
        model, count = whole.probe.model, whole.units.count
        latents, stop = {}, 0
        for name, at in model.latents.items():
            if name not in whole.local_sites:
                size = at.index.stop - at.index.start
                latents[name] = Latent(slice(stop, stop := stop + size), at.shape)
        outside = {k: x for k, x in whole.probe.split(integral.is_prior).items() if x.any()}
        of_globals = model.program.select(
            lambda t: {key: {k: t[key][k] for k in latents} for key in ("values", "bounds")}
        )

        def tables(theta: jax.Array) -> Tree:
            position, logs = integral.position(theta), integral.log_likelihoods(theta, self.order)
            terms = {
                k: jnp.where(outside[k], x, 0)
                for k, x in model.terms(position).items()
                if k in outside
            }
            terms |= {UNITS: logs[:count], _UNREAD: logs[count:].sum()}
            masks = dict.fromkeys([*latents, *terms], jnp.array(True))
            return of_globals(position) | {"terms": terms, "masks": masks, "outcomes": {}}

        # With no family, a site is never written in another form.
        sites = {k: SiteInfo("factor", {}, shape=x.shape) for k, x in outside.items()}
        sites |= {name: model.sites[name]._replace(family=None) for name in latents}
        sites |= {UNITS: SiteInfo("factor", {}, shape=(count,)), _UNREAD: SiteInfo("factor", {})}
        source, mean = Program.trace(tables, integral.theta_shape), model.prior_mean
        return TracedModel(
            model.call, model.given, latents, sites, mean[integral.is_global], source, source.fold()
        )
