"""The start that a fit chooses."""
