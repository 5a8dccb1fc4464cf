"""A sandbox's files, from the caller's side: transfer, snapshots and review."""
