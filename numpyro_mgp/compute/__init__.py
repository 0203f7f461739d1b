"""Random streams, compiled calls and traced programs. Nothing here knows of statistics."""
