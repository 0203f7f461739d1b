"""The only code that reads NumPyro traces."""
