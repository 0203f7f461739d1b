"""Whether resampling would leave some parameter with no data."""

import numpy as np

from numpyro_mgp.bags import Bags
from numpyro_mgp.model.start import spectrum
from numpyro_mgp.model.structure import Structure

_TRIALS = 500
# A direction that rests on so few units that a resample can miss them all gives
# those units far more leverage than this.
_HIGH_LEVERAGE = 0.01


def starved_site(structure: Structure, bags: Bags) -> str | None:
    """A global latent site that the data inform but some of these bags would not."""
    probe, units = structure.probe, structure.units
    model, is_data = probe.model, structure.rows.of_term >= 0
    parameters = np.flatnonzero((structure.parameter_owners < 0) & probe.moving(is_data))
    if not len(parameters):
        return None
    if len(parameters) >= is_data.sum() * min((bags.size or units.count) / units.count, 1) / 2:
        return max(model.latents, key=lambda name: np.prod(model.latents[name].shape))

    jacobian = probe.jacobian(parameters, is_data)
    values, vectors = spectrum(jacobian)
    # Directions close to rounding error cannot be told from absent ones.
    keep = values > 1e-9 * values[-1]
    directions = vectors[:, keep] / np.sqrt(values[keep])
    basis, owners = jacobian @ directions, structure.term_owners[is_data]
    leverage = np.bincount(owners, np.sum(basis**2, axis=1))
    fragile = leverage[owners] > _HIGH_LEVERAGE
    basis, owners = basis[fragile], owners[fragile]
    share, turn = np.linalg.eigh(basis.T @ basis)
    turn = turn[:, share > 1 - 1e-6]  # where all the information is on those units
    basis = basis @ turn
    for trial in range(_TRIALS if turn.size else 0):
        drawn = basis[bags[trial][owners] > 0]
        gram = drawn.T @ drawn
        try:
            np.linalg.cholesky(gram - 1e-7 * np.eye(len(gram)))
        except np.linalg.LinAlgError:
            lost = directions @ turn @ np.linalg.eigh(gram)[1][:, 0]
            return model.latent_at(int(parameters[np.argmax(np.abs(lost))]))
    return None
