"""Languages whose runtime has a wall of its own, which stands inside the back end's."""
