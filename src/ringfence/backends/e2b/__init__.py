"""The `e2b` back end: a sandbox of E2B's service."""
