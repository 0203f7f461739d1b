"""Choose one mode of a posterior, so that the labels of a mixture agree between bags."""

import numpy as np

from numpyro_mgp.errors import warn

NEGLIGIBLE = 10.0  # a mode this far below another in log mass holds no draws
_TIE = 1.5


def heaviest_mode(log_masses: np.ndarray, centres: np.ndarray) -> int:
    """Of modes that tie, as relabellings do, every method takes the most ascending."""
    ascent = centres @ np.arange(1, centres.shape[1] + 1)
    return int(np.where(log_masses >= log_masses.max() - _TIE, ascent, -np.inf).argmax())


def warn_of_modes() -> None:
    warn(
        "The posterior has several modes of similar mass, and these draws describe one of "
        "them. That is right if the others only swap labels or signs; to choose the mode, "
        "order the components or constrain the signs."
    )
