"""What the back ends share whose sandbox is built by another program, the wrapper."""
