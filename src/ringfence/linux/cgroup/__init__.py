"""Cgroups, v2 and v1: `find()` a place for them, then `create` one for each sandbox."""

from ringfence.linux.cgroup.group import Cgroup
from ringfence.linux.cgroup.host import Cgroups, find

__all__ = ["Cgroup", "Cgroups", "find"]
