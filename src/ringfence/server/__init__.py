"""The two servers, `e2b` and `mcp`, and the HTTP, keys and isolation checks that they share."""
