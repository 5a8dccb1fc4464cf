"""The way out of a sandbox: rules, DNS and the proxy, which runs in a process of its own."""
