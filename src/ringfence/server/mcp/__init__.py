"""`ringfence mcp`: a sandbox for each client of the Model Context Protocol."""
