"""The event loop, thread pools and waiting primitives that the caller's process shares.

Nothing here knows of sandboxes, or imports any of ringfence but `platform`.
"""
