"""The `wasm` back end: Python and WASI commands in wasmtime."""
