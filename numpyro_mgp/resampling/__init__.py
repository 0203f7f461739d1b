"""Units, and the weights that a bootstrap puts on them."""
