"""A guest on gVisor: the porter starts `runsc` on a finished root, and the lodger runs inside."""
