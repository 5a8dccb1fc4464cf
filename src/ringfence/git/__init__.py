"""Git's own files as data. Standard library only, since the supervisor uses it too."""
