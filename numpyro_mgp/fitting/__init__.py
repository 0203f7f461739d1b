"""What every sampler of a NumPyro model shares, from its bound data to its report."""
