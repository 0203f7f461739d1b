"""A NumPyro model, traced into functions of one parameter vector."""
