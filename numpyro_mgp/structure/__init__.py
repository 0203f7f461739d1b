"""Which terms and latents of a model belong to which independent unit."""
