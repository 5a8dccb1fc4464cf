"""A sandbox's outbound network: host rules, DNS, and the proxy, which is a separate process."""
