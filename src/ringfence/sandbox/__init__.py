"""The caller's side of a sandbox, which is the same on every back end.

A call enters at one_shot.py (`run`, `run_code`) or sandbox.py (`Sandbox`). admission.py checks
it, session.py starts it in a box from pool.py, and connection.py carries it to the guest.
monitor.py keeps its limits, and run.py turns its end into a `Result`.
"""
