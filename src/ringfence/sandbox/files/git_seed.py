"""Forwards names that have moved, until their importers have followed."""

from ringfence.sandbox.files.snapshots import GitSeed as GitSeed
