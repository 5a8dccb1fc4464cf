"""File jobs: reading, writing and watching files as the sandbox sees them."""
