"""The posterior of a model that came with no kernel: by the shortcut wherever its checks pass."""

from dataclasses import dataclass

import numpy as np

from numpyro_mgp.compute.batching import concatenate
from numpyro_mgp.compute.runtime import parallel_map
from numpyro_mgp.compute.sharing import shared
from numpyro_mgp.compute.trees import Tree
from numpyro_mgp.jobs import Job, by_draw
from numpyro_mgp.jobs.tasks import Batch
from numpyro_mgp.mcmc.nuts import NutsSampler, Sampled
from numpyro_mgp.mcmc.pilot import NUM_CHAINS
from numpyro_mgp.mcmc.shortcut.bag_proposals import BagProposals
from numpyro_mgp.mcmc.shortcut.frames import Frames
from numpyro_mgp.mcmc.shortcut.metropolis import BURN_IN, MAX_STICKING, run_chains
from numpyro_mgp.mcmc.shortcut.surface import Surface, num_rows
from numpyro_mgp.mcmc.shortcut.survey import Survey, UnsuitedError, survey
from numpyro_mgp.structure.scales import learnt_priors

_NAME = "independence Metropolis"
_MAX_PARAMETERS = 256  # beyond which a dense proposal costs as much as it saves
_MAX_HANDED_OVER = 0.1  # of the bags, beyond which the others may have passed by luck
_SLACK = 2.5  # on `MAX_STICKING`, for the chains' own weights


@dataclass(frozen=True)
class ShortcutSampler(NutsSampler):
    def draw(self, job: Job) -> Sampled:
        try:
            found = job.tasks.once("survey", lambda: self._survey(job.bags is not None))
            if "reason" in found:
                raise UnsuitedError(found["reason"])
            return self._bagged(job, found) if job.bags else self._plain(job, found)
        except UnsuitedError as error:
            reason = str(error)
        sampled = self.by_kernel(job)
        return sampled._replace(attrs={**sampled.attrs, "sampler_reason": reason})

    def _survey(self, bagged: bool) -> Survey:
        """Or the "reason" that there is none."""
        model, densities = self.probe.model, self.densities(False, bagged)

        def attempt() -> Survey:
            data = model.names("observed", "factor")
            priors = self.structure.priors if self.marginal else learnt_priors(model, data)
            # A funnel's neck can hold much of the mass and yet lie on no line from the mode.
            if learnt := [name for name, prior in priors.items() if not prior.tentative]:
                return {"reason": f"Sites {learnt} have a learnt prior."}
            if model.size > _MAX_PARAMETERS:
                return {"reason": f"The model has over {_MAX_PARAMETERS} parameters."}
            try:
                with np.errstate(all="ignore"):
                    return survey(densities)
            except UnsuitedError as error:
                return {"reason": str(error)}
            except (NotImplementedError, np.linalg.LinAlgError) as error:
                return {"reason": f"The density cannot be surveyed ({error!r:.100})."}

        if densities.layered:
            return {"reason": f"Sites {self.structure.local_sites} have values for each unit."}
        name = "survey", self.request.learning_rate, bagged and bool(self.structure.trial_sites)
        return shared(name, attempt, self.probe)

    def _plain(self, job: Job, found: Survey) -> Sampled:
        surface = Surface.of(self.densities(False, False).centred_at(found["mode"]))
        frame = Frames.alike(surface, np.zeros(1, int), found["centre"], found["root"])
        shares = list(map(len, np.array_split(np.arange(job.num_draws), NUM_CHAINS)))

        def chain(index: int) -> Tree:
            rngs = [job.seed["shortcut", index].generator()]
            with np.errstate(all="ignore"):
                results = run_chains(frame, rngs, shares[index], found["thinning"])
            return {name: x[0] for name, x in results.items()} | {"sticking": results["sticking"]}

        chains = np.flatnonzero(shares).tolist()
        results = concatenate(parallel_map(chain, chains, "Chains", job.tasks.progress_bar))
        if not np.isfinite(results["lp"]).all():
            raise UnsuitedError("A chain found no finite density.")
        _check_mixing(results["sticking"], job.num_draws)
        attrs = {"sampler": _NAME, "thinning": found["thinning"]}
        return Sampled(results["positions"], _statistics(results), attrs)

    def _bagged(self, job: Job, found: Survey) -> Sampled:
        size, indices = num_rows(self.densities(False, True)), np.array(job.indices)
        fits = job.map("Bags", _fits, self, found, size)
        failed = fits["thinning"] == 0
        if failed.mean() > _MAX_HANDED_OVER:
            raise UnsuitedError(f"{failed.mean():.0%} of the bags are too far from Gaussian.")
        _check_mixing(fits["sticking"][~failed], np.sum(~failed))
        borrowed = np.where(fits["is_own"], -1, fits["misfit"])
        scores = np.where(failed, -np.inf, [fits["distance"], borrowed])
        audited = np.unique(indices[scores.argmax(1)]).tolist()
        causes = job.map("Audit", _audits, self, found, bags=audited)["cause"]
        for bag, cause in zip(audited, causes, strict=True):
            if cause:
                raise UnsuitedError(f"Bag {bag} failed its audit. {cause}")

        results = {name: by_draw(x) for name, x in fits.items() if x.ndim > 1}
        flags = {"readapted": fits["is_own"], "audited": np.isin(indices, audited)}
        stats = _statistics(results) | {k: x.repeat(job.num_draws) for k, x in flags.items()}
        thinning = int(fits["thinning"].max())
        attrs = {"sampler": _NAME, "burn_in": BURN_IN * thinning, "thinning": thinning}
        attrs |= {"audit_rounds": 1, "audit_passed": 1}
        if failed.any():
            theirs, nuts = failed.repeat(job.num_draws), self.by_kernel(job, indices[failed])
            results["positions"][theirs] = nuts.positions
            for name, values in nuts.stats.items():
                stats[name][theirs] = values
            reason = f"{failed.sum()} of {len(failed)} bags are too far from Gaussian."
            attrs = {**nuts.attrs, "sampler": f"{_NAME}, NUTS", "sampler_reason": reason}
        return Sampled(results["positions"], stats, attrs, found["draws"])


def _check_mixing(sticking: np.ndarray, count: int) -> None:
    """Together the chains have many more proposals than the survey, and see further out."""
    if not (sticking.mean(0) <= _SLACK * MAX_STICKING + 1 / count).all():
        raise UnsuitedError("The chains met points that the proposal rarely reaches.")


def _statistics(results: Tree) -> dict[str, np.ndarray]:
    """Those of NUTS, so that fits join and code reads both. This sampler takes no leapfrog step."""
    own = {name: results[name] for name in ("lp", "energy", "acceptance_rate")}
    return own | {k: np.zeros(len(own["lp"])) for k in ("diverging", "n_steps", "step_size")}


def _proposals(sampler: ShortcutSampler, job: Job, found: Survey) -> BagProposals:
    assert job.bags is not None
    densities = sampler.densities(False, True).centred_at(found["mode"])
    return BagProposals(densities, job.bags, found, job.seed["shortcut"], job.num_draws)


def _fits(sampler: ShortcutSampler, job: Job, found: Survey) -> Batch:
    return np.errstate(all="ignore")(_proposals(sampler, job, found).fit)


def _audits(sampler: ShortcutSampler, job: Job, found: Survey) -> Batch:
    audit = np.errstate(all="ignore")(_proposals(sampler, job, found).audit)
    return lambda members: {"cause": np.array(list(map(audit, members)))}
