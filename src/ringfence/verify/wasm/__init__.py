"""The probes on `wasm`, whose programs have no shell, no fork and no way to call the kernel."""
