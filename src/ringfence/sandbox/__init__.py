"""Sandboxes: all that is the same on every back end."""
