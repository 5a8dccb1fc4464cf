"""JavaScript and TypeScript on Deno: its permissions, its refusals, and how it is started."""
