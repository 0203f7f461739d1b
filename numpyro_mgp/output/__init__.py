"""The only code that knows ArviZ and matplotlib."""
