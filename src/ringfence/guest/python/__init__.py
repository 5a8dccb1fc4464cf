"""Runs Python code in a sandbox: scripts, cells and preloaded modules."""
