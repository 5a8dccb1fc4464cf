"""Walks, copies and removes trees that a sandbox could write."""
