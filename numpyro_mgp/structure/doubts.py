"""The error for a model that can be read in several ways, with the line that chooses each."""

from collections.abc import Mapping

from numpyro_mgp.errors import ModelError

# A bootstrap of fewer clusters has at most 35 distinct resamples, of which more than one in a
# hundred repeats a single cluster. So few levels may as well be the whole list of them.
MIN_CLUSTERS = 5


def readings(cause: str, choices: Mapping[str, str]) -> ModelError:
    """``choices`` maps an option, as the user would type it, to the case in which it is right."""
    lines = "".join(f"\n  {option}  # {case}" for option, case in choices.items())
    return ModelError(f"{cause} Pass the option that fits your data:{lines}")


def quoted(names: str | list[str] | list[list[str]]) -> str:
    """As Python source."""
    return repr(names).replace("'", '"') if '"' not in repr(names) else repr(names)


def listed(names: list[str]) -> str:
    shown = names if len(names) < 5 else [*names[:2], "…", names[-1]]
    return ", ".join(name if name == "…" else f"'{name}'" for name in shown)
