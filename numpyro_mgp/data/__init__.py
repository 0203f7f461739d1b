"""The user's arguments: calls, checked tables and their fingerprints."""
