"""Studies of how well a method's intervals hold."""
