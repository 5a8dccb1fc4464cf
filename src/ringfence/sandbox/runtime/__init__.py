"""The event loop, waiting and threads that every sandbox shares."""
