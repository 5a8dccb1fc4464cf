"""Until fuzz/ has the new path."""

from ringfence.server.e2b.envd import framing as framing
