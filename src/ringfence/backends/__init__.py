"""The back ends, a folder each, and what they share."""
