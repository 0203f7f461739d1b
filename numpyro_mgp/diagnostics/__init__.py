"""How well a method's intervals hold."""
