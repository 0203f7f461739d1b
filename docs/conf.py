"""The manual as a site: `sphinx-build -W docs site`."""

import re

from sphinx.application import Sphinx

project = html_title = "numpyro_mgp"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_show_copyright = False
myst_heading_anchors = 3

default_role = "literal"  # docstrings quote names in single backticks
autodoc_typehints = "none"  # their text says what each option takes
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True


def join_names(
    app: Sphinx, what: str, name: str, obj: object, options: object, lines: list
) -> None:
    """Napoleon needs the options that share a description on one line, with stars escaped."""
    text = re.sub(r"(?m)^( +(?:\w+, )+\w+,)\n +(?=[\w, ]+:)", r"\1 ", "\n".join(lines))
    lines[:] = text.replace(", **kwargs:", r", \*\*kwargs:").split("\n")


def setup(app: Sphinx) -> None:
    app.connect("autodoc-process-docstring", join_names, priority=100)
