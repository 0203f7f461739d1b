"""The package's own rules: one meaning for each name, and help for each public one."""

import ast
import inspect
import re
from collections import Counter
from pathlib import Path

import pytest

import numpyro_mgp as mgp

FILES = [x for x in Path(mgp.__file__).parent.rglob("*.py") if x.name != "__init__.py"]
PUBLIC = {
    name: value
    for module in (mgp, mgp.engines, mgp.functionals)
    for name in module.__all__
    if inspect.isfunction(value := getattr(module, name)) or inspect.isclass(value)
}


def test_no_file_or_class_name_means_two_things():
    nodes = (node for path in FILES for node in ast.parse(path.read_text("utf-8")).body)
    names = [x.name for x in FILES] + [x.name for x in nodes if isinstance(x, ast.ClassDef)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


@pytest.mark.parametrize("name", PUBLIC)
def test_help_has_every_option_and_an_example(name):
    value, text = PUBLIC[name], PUBLIC[name].__doc__
    assert ">>>" in text
    options = [] if name.endswith(("Error", "Warning")) else inspect.signature(value).parameters
    assert [x for x in options if not (x.startswith("_") or re.search(rf"\b{x}\b", text))] == []
