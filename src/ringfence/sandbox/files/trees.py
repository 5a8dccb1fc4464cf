"""Forwards names that have moved, until their importers have followed."""

from ringfence.workspace.record_check import RecordChecker

WorkspaceTree = RecordChecker
