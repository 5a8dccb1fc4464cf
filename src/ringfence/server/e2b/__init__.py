"""`ringfence serve`: the HTTP API of E2B, served from ringfence sandboxes."""
