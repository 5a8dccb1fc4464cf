"""Forwards names that have moved, until their importers have followed."""

from ringfence.workspace.archive import Origin as Origin
