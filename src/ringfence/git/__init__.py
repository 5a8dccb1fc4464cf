"""Git's own files as data. Standard library only and valid on 3.9, for the supervisor."""
