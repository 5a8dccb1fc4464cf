"""Speed against the peers and against no sandbox: `python -m benchmarks [NAME...]`."""
