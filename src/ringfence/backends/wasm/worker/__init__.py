"""The workers of the `wasm` back end."""
