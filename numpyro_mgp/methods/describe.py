"""Inspect a model, or a method, without sampling."""

from typing import Any

from numpyro_mgp.data.call import Call
from numpyro_mgp.engines import Engine
from numpyro_mgp.errors import ModelError
from numpyro_mgp.methods.adjusted import Adjusted
from numpyro_mgp.methods.bag import Bagged
from numpyro_mgp.methods.base import Method
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.model.kernels import model_of
from numpyro_mgp.model.start import read_model
from numpyro_mgp.resampling.units import Design
from numpyro_mgp.structure.description import Description
from numpyro_mgp.structure.owners import find_structure


def describe(model: Any, /, *args: Any, **kwargs: Any) -> Description:
    """Show the resampling unit, n, and which sites are data, prior, local and global.

    ``model`` may also be a method, to see the effect of its options, as in
    ``describe(bag(NUTS(model), groups="school"), school, y=y)``.
    """
    design = Design()
    if isinstance(method := getattr(model, "bayes_bag", model), Bagged | Adjusted):
        method, design = getattr(method, "method", method), method.design
    method = method if isinstance(method, Method) else Bayes(method)
    owner: Any = getattr(method, "engine", method)
    if isinstance(owner, Engine):
        raise ModelError(f"{type(owner).__name__} has no sites. Pass a NumPyro model.")
    probe = read_model(Call(model_of(owner.model), args, kwargs))
    structure = find_structure(probe, design, method.data_sites, method.global_sites)
    return Description.of(structure)
