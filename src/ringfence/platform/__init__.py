"""All that differs on Windows and macOS."""
