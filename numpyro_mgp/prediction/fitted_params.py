"""The values that a model's ``param`` sites had when it was fitted."""

from dataclasses import replace
from functools import wraps

import jax
from numpyro.primitives import Messenger

from numpyro_mgp.data.call import Call
from numpyro_mgp.data.columns import with_columns
from numpyro_mgp.data.record import Record
from numpyro_mgp.errors import ModelError
from numpyro_mgp.model.sites import Message
from numpyro_mgp.model.traced import trace_call


def with_fitted_params(call: Call, record: Record | None, has_lost_keys: bool) -> Call:
    """Without a record, each takes its initial value, as under NumPyro's MCMC."""
    if has_lost_keys:
        model = wraps(call.model, updated=())(_WithoutKeys(call.model))
        return replace(call, model=model, params={})
    if not record or not record.params:
        return replace(call, params={})
    # The record has only the arrays, and the model knows how they nest.
    params = dict(trace_call(with_columns(call, record.columns)).params)
    for name in params.keys() & record.params.keys():
        leaves, tree = jax.tree.flatten(params[name])
        saved = jax.device_put(record.params[name])
        params[name] = jax.tree.unflatten(tree, [saved.get(i, x) for i, x in enumerate(leaves)])
    return replace(call, params=params)


class _WithoutKeys(Messenger):
    def process_message(self, msg: Message) -> None:
        if msg["type"] == "prng_key":
            raise ModelError(
                "The model draws random values outside its sample sites, as for a `param`, and "
                "this fit is from version 0.2, which did not keep them. Fit the model again."
            )
