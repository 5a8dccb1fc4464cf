"""Runs Python and WASI commands in wasmtime. Start at `engine.Engine`."""
