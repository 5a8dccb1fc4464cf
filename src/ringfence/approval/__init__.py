"""Ready-made ways to put a request to a person."""
