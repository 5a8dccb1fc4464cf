"""Forwards names that have moved, until their importers have followed."""

from ringfence.workspace.archive import Unreadable as Unreadable
from ringfence.workspace.archive import Writer as Writer
from ringfence.workspace.archive import read as read
