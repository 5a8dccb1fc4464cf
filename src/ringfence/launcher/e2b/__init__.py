"""What runs in a sandbox of E2B's, as its ordinary user."""
