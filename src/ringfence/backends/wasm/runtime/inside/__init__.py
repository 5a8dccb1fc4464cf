"""The program that is built into the Python component. It runs only under WebAssembly."""
