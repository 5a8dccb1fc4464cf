"""A guest in a virtual machine: `early` and `init` run inside, and the keeper on the host."""
