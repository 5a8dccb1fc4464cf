"""The servers: E2B's API over HTTP, and MCP."""
