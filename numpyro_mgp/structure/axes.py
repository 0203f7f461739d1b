"""Along which axes of a wide site its rows lie."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from numpyro_mgp.compute.tracing.dependence import SEVERAL
from numpyro_mgp.errors import ModelError
from numpyro_mgp.structure.doubts import MIN_CLUSTERS, quoted, readings
from numpyro_mgp.structure.hints import Axes, Hints
from numpyro_mgp.structure.series import lags_along


@dataclass(frozen=True)
class AxisFinder:
    hints: Hints

    def find(self, name: str, others: Mapping[str, Axes]) -> Axes:
        """``others`` has the axes of the sites that are settled."""
        site, given = self.hints.model.sites[name], self.hints.observed.given
        shape, axes = site.shape, [axis for axis, size in enumerate(site.shape) if size > 1]
        if isinstance(given, Mapping):
            chosen = np.atleast_1d(given[name]).tolist()
            if not all(-len(shape) <= axis < len(shape) for axis in chosen):
                raise ModelError(
                    f"Site '{name}' has shape {shape}, with no axis {given[name]}. "
                    "Give its row axis in `data_sites`."
                )
            return tuple(sorted({axis % len(shape) for axis in chosen}))
        if len(axes) < 2 or np.prod(shape) in self.hints.lengths:
            return tuple(axes)
        labelled = [axis for axis in axes if shape[axis] in self.hints.lengths]
        clustered = {axis for labels in self.hints.clusters for axis in self._varying(name, labels)}
        if len(labelled) <= len(self.hints.lengths) and (labelled or clustered):
            return tuple(sorted({*labelled, *clustered}))
        axes = labelled or axes
        known = {self.hints.length(*other) for other in others.items()}
        own, plated = self._outcome_axes(name, axes), set(site.plates)
        # Each fact rules out the axes that fail it, unless all of them do.
        for keep in (
            lambda axis: shape[axis] >= MIN_CLUSTERS,
            lambda axis: axis < len(shape) - site.event_ndim,
            lambda axis: not (site.in_scan and axis == 0),
            lambda axis: not lags_along(self.hints.observed, name, axis),
            lambda axis: axis not in own,
            lambda axis: axis in plated,
            lambda axis: shape[axis] in known,
        ):
            axes = list(filter(keep, axes)) or axes if len(axes) > 1 else axes
        if len(axes) > 1:
            self.hints.doubts.append(self._axis_error(name, axes))
        axis = max(axes, key=shape.__getitem__)
        self.hints.notes.append(f"The rows of site '{name}' lie along {self._called(name, axis)}.")
        return (axis,)

    def _varying(self, name: str, labels: np.ndarray) -> list[int]:
        """The axes along which clusters change. Those of single terms say nothing of rows."""
        probe = self.hints.observed.probe
        own = labels[probe.slices[name]].reshape(probe.model.sites[name].shape)
        if np.bincount(own[own >= 0]).max(initial=0) < 2:
            return []
        lowest = np.where(own >= 0, own, own.max())
        return [axis for axis in range(own.ndim) if (own.max(axis) > lowest.min(axis)).any()]

    def _outcome_axes(self, name: str, axes: list[int]) -> list[int]:
        """Those whose entries have parameters of their own, with fixed priors.

        They are different outcomes, or fixed effects. But if they share other parameters, and
        are the most numerous or every axis is a plate, the entries may as well be a sample.
        """
        probe = self.hints.observed.probe
        terms, found = probe.model.dependence.take(probe.slices[name]), []
        shape = probe.model.sites[name].shape
        declared = set(axes) <= set(probe.model.sites[name].plates)
        for axis in axes:
            owners = terms.input_owners(self.hints.index(name, (axis,)).ravel())
            private = len(np.unique(owners[owners >= 0])) > shape[axis] / 2
            is_longest = shape[axis] == max(shape[other] for other in axes)
            if private and not ((declared or is_longest) and (owners == SEVERAL).any()):
                found.append(axis)
        return found

    def _called(self, name: str, axis: int) -> str:
        plate = self.hints.model.sites[name].plates.get(axis)
        return f"plate '{plate}'" if plate else f"axis {axis}"

    def _axis_error(self, name: str, axes: list[int]) -> ModelError:
        sites, shape = self.hints.observed.data_sites, self.hints.model.sites[name].shape

        def option(chosen: int | Axes) -> str:
            def own(site: str) -> int | Axes:
                other = self.hints.model.sites[site].shape
                return chosen if other == shape else (int(np.argmax(other)) if other else ())

            return "data_sites={" + ", ".join(f"{quoted(x)}: {own(x)}" for x in sites) + "}"

        choices = {
            option(axis): f"the {shape[axis]} entries of {self._called(name, axis)} are independent"
            for axis in axes
        }
        choices[option(tuple(axes))] = "every single value is independent"
        if len(axes) == 2:
            ways = ", ".join(f"range({shape[axis]})" for axis in axes)
            choices[f"groups=[{ways}]"] = "values are clustered along both axes"
        cause = (
            f"Site '{name}' has shape {shape}, and the model does not say which axis is a sample."
        )
        return readings(cause, choices)
