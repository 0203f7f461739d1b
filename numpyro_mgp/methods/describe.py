"""Inspect a model, or a method, without sampling."""

from typing import Any

from numpyro_mgp.engines import Engine, PosteriorPredictive
from numpyro_mgp.errors import ModelError
from numpyro_mgp.methods.bag import Bagged, bag
from numpyro_mgp.methods.compare import Comparison
from numpyro_mgp.model.description import Description
from numpyro_mgp.model.inputs import Call
from numpyro_mgp.model.start import read_model
from numpyro_mgp.model.structure import find_structure


def describe(model: Any, /, *args: Any, **kwargs: Any) -> Description:
    """Show the resampling unit, n, and which sites are data, prior, local and global.

    ``model`` may also be a method, to see the effect of its options, as in
    ``describe(bag(NUTS(model), groups="school"), school, y=y)``.
    """
    bagged = model.bayes_bag if isinstance(model, Comparison) else model
    bagged = bagged if isinstance(bagged, Bagged) else bag(bagged)
    method = bagged.method
    owner: Any = getattr(method, "engine", method)
    if isinstance(owner, Engine):
        raise ModelError("An engine of your own has no sites. Pass a NumPyro model.")
    probe = read_model(Call(PosteriorPredictive(owner.model).kernel.model, args, kwargs))
    structure = find_structure(probe, bagged.design, method.data_sites, method.global_sites)
    return Description.of(structure)
