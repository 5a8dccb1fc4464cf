"""One module for each group of rows. Each has a docstring and a `rows()` generator."""
