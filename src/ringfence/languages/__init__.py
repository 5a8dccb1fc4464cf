"""Languages whose runtime has permissions of its own, inside the back end's isolation."""
