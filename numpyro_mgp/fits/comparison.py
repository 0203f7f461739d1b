"""The fits that `compare` returns, and how they print."""

import textwrap
from html import escape
from typing import Any

from numpyro_mgp.fits.attributes import Attributes, Resampled
from numpyro_mgp.fits.inference_data import Fit

_LINE = 88


class Fits(dict[str, Fit]):
    """A dict of fits by method, which prints what was resampled and which engine ran.

    Example:
        >>> import jax, numpy as np, numpyro_mgp as mgp
        >>> method = mgp.bag(mgp.MGP(mgp.engines.GaussianMean()), 40, groups=np.arange(60) // 2)
        >>> print(Fits(bMGP=method.run(jax.random.key(0), np.arange(60.0))))
        Fits       'bMGP'
        Resampled  30 groups, which hold 60 rows...
        Weights    bootknife...
        Engine     GaussianMean
    """

    def copy(self) -> "Fits":
        return Fits(self)

    def __repr__(self) -> str:
        return "\n".join(
            textwrap.fill(text, _LINE, initial_indent=f"{label:11}", subsequent_indent=" " * 11)
            for label, text in self._facts()
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))

    def _repr_html_(self) -> str:
        left = 'style="text-align: left; vertical-align: top"'
        rows = (
            f"<tr><th {left}>{k}</th><td {left}>{escape(x)}</td></tr>" for k, x in self._facts()
        )
        # Without these classes, Jupyter reads the text between two dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(rows)}</table>'

    def _facts(self) -> list[tuple[str, str]]:
        """Labelled lines. One that the fits disagree on is given for each, with their names."""
        facts: dict[str, dict[str, list[str]]] = {}
        for name, fit in self.items():
            for label, text in _describe(Attributes.of(fit)).items():
                facts.setdefault(label, {}).setdefault(text, []).append(str(name))
        lines = [("Fits", ", ".join(map(repr, self)) or "none")]
        for label, texts in facts.items():
            for text, names in texts.items():
                is_named = len(texts) > 1 or label == "Fallback"
                lines.append((label, f"{' and '.join(names)}: {text}" if is_named else text))
        return lines


def _describe(attrs: Attributes) -> dict[str, str]:
    facts = {}
    if resampled := attrs.resampled:
        facts["Resampled"] = _units(resampled)
        if resampled.weights:
            reason = resampled.weights_reason
            facts["Weights"] = resampled.weights + (reason and f" ({reason})")
    if attrs.withheld:
        facts["Withheld"] = attrs.withheld
    if attrs.kept:
        facts["Kept"] = f"as bagged. {attrs.kept}"
    if attrs.engine:
        facts["Engine"] = attrs.engine
    if attrs.engine_reason is not None:
        facts["Fallback"] = (
            "copied from the posterior's draws, and so no second opinion on them. The first "
            f"choice of engine was not used. {attrs.engine_reason}"
        )
    return facts


def _units(resampled: Resampled) -> str:
    count, rows, unit = resampled.num_units, resampled.num_rows, resampled.unit
    # A series' units are its rows, which are drawn in blocks.
    text = f"{count:,} rows, in {unit}" if unit.startswith("blocks") else f"{count:,} {unit}"
    if rows is not None and rows != count:
        text += f", which hold {rows:,} rows" if rows > count else f", given as {rows:,} rows"
    if resampled.num_strata > 1:
        text += f", within {resampled.num_strata:,} strata"
    return f"{text}. {resampled.unit_note}" if resampled.unit_note else text
