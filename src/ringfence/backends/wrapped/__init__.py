"""Shared by the back ends whose namespaces another program makes."""
