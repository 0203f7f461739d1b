"""Methods: immutable objects whose ``run`` takes a key and the model's arguments."""
