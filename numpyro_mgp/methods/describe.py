"""Inspect a model, or a method, without sampling."""

from typing import Any

from numpyro_mgp.compute.precision import precise
from numpyro_mgp.data.call import Argument, Call
from numpyro_mgp.engines import Engine
from numpyro_mgp.errors import ModelError
from numpyro_mgp.methods.adjusted import Adjusted
from numpyro_mgp.methods.bag import Bagged
from numpyro_mgp.methods.base import Method
from numpyro_mgp.methods.bayes import Bayes
from numpyro_mgp.methods.compare import Comparison
from numpyro_mgp.model.kernels import ModelOrKernel, model_of
from numpyro_mgp.model.start import read_model
from numpyro_mgp.resampling.design import Design
from numpyro_mgp.structure.data_sites import ObservedSites
from numpyro_mgp.structure.description import Description
from numpyro_mgp.structure.owners import find_structure


@precise
def describe(
    model: ModelOrKernel | Method | Bagged | Comparison, /, *args: Argument, **kwargs: Argument
) -> Description:
    """Show what would be resampled, and the role of each site, without sampling.

    Args:
        model: a NumPyro model or a kernel. Or a method, to see the effect of its options.
        *args, **kwargs: the model's arguments.

    Returns:
        A `Description`, which prints as a table. Its attributes are ``unit``, ``n``,
        ``num_rows``, ``num_strata``, ``data_sites``, ``prior_sites``, ``local_sites``,
        ``global_sites`` and ``notes``.

    Raises:
        ModelError: if the model has no independent units, or can be read in several ways. The
            message then has the option that chooses each.

    Example:
        >>> import jax, numpy as np, numpyro, numpyro.distributions as dist
        >>> import numpyro_mgp as mgp
        >>> def model(y):
        ...     mu = numpyro.sample("mu", dist.Normal(0, 100))
        ...     numpyro.sample("y", dist.Normal(mu, 1), obs=y)
        >>> y = np.tile([-3.0, 3.0], 50)
        >>> mgp.describe(mgp.bag(model, groups=np.arange(100) // 5), y)
        unit          groups
        n             20 (100 rows)
        data sites    y
        prior sites   none
        local sites   none
        global sites  mu
    """
    design = Design()
    if isinstance(method := getattr(model, "bayes_bag", model), Bagged | Adjusted):
        method, design = getattr(method, "method", method), method.design
    method = method if isinstance(method, Method) else Bayes(method)
    owner: Any = getattr(method, "engine", method)
    if isinstance(owner, Engine):
        raise ModelError(f"{type(owner).__name__} has no sites. Pass a NumPyro model.")
    probe = read_model(Call(model_of(owner.model), args, kwargs))
    structure = find_structure(ObservedSites(probe, method.data_sites), design, method.global_sites)
    if structure.doubt:
        raise structure.doubt
    return Description.of(structure)
