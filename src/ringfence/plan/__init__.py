"""Turns a policy into plans: data that says what a sandbox may reach."""
