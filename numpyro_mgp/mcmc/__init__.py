"""NUTS for the data and for all of their bags, from one compiled program."""
