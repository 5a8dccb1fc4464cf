"""Turns a policy into plans: data that says what a sandbox may reach. Every back end shares it.

It runs on the host, reads the host's files, and imports no back end. `access` resolves a
policy's paths, `layout` makes mounts and Landlock rules of them, and `spec` types what a guest
is sent.
"""
