"""What runs inside a sandbox. Standard library only, and valid on Python 3.9."""

HOSTNAME = "sandbox"
