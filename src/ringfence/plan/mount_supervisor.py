"""Plans the supervisor of a sandbox that has mounts: `native` or `bubblewrap`. Most need none.

It *guards* the host's folders where one is written directly or has a hidden file in it, and then
gets every call on a path. For a folder that is only read, it makes the opens, to keep the host's
FIFOs shut. Beside an overlay it gets renames and links, which an unprivileged overlay does only
in part, and sees the opens if there is a hidden path to report.
"""

from __future__ import annotations

import functools
import marshal
import os
from typing import TYPE_CHECKING

from ringfence.guest.supervisor import dispatch
from ringfence.guest.supervisor.view import READ, RUN, WRITE, View
from ringfence.linux import landlock, seccomp
from ringfence.linux.mounts import STAGE, WHITEOUT, Mount
from ringfence.linux.seccomp import supervised
from ringfence.paths import nearest, within
from ringfence.plan import file_guard
from ringfence.plan.access import Access
from ringfence.plan.layout import Layout
from ringfence.policy import Policy

if TYPE_CHECKING:
    from ringfence.guest.supervisor.spec import SupervisorPlan

PRIVATE_LAYER = f"{STAGE}/private"
_EVERYTHING = READ | WRITE | RUN  # The mounts decide.
_FOR_OVERLAYS = ("rename", "renameat", "renameat2", "link", "linkat")
_program = functools.cache(supervised.beside_mounts)
_second_program = functools.cache(supervised.after_enrolling)


class MountSupervisor:
    def __init__(self, policy: Policy, access: Access) -> None:
        self._policy, self._access = policy, access
        self._guard = guard = file_guard.Guard(policy, access)
        self.guards = bool(guard.changes_view or guard.exposed or access.dot_entries_of)
        self.calls: tuple[str, ...] = ()
        self._opens_all = guard.shows_endpoints
        # A supervisor would act outside a job's label, and capabilities let a job give a file
        # another path.
        if policy.apparmor or policy.selinux or not policy.drop_capabilities:
            self.guards = self._opens_all = False
        elif self.guards:
            self.calls = (*supervised.ON_FILES, *file_guard.FOR_PRIVATE_LAYER)
        elif not policy.read_only and any(mode == "overlay" for _, mode in access.grants):
            self.calls = _FOR_OVERLAYS
        if self.calls == _FOR_OVERLAYS and guard.hidden:
            self.calls += ("open", "openat", "unlink", "unlinkat", "rmdir")
        if self._opens_all:
            is_old = landlock.abi() < landlock.FIRST_WITH_CONNECT
            self.calls += (*supervised.OPENS, *supervised.ADDRESSING * is_old)

    def mounted(self) -> Access:
        """The access that is left for the mounts to enforce."""
        access = self._access
        if self._guard.shows_endpoints and not self._opens_all:
            return file_guard.masked(access)
        return access._replace(protected=self._guard.read_only()) if self.guards else access

    def supervised(self, layout: Layout) -> tuple[Layout, bytes]:
        """Adjust a layout that was planned from `mounted`, and add the marshalled plan, if any."""
        if not self.calls:
            return layout, b""
        layout = self._adjust(layout)
        layout = layout._replace(mounts=tuple(map(self._without_later_files, layout.mounts)))
        # Version 2 has no references between objects, so equal plans give equal bytes.
        return layout, marshal.dumps(dict(self.plan(layout)), 2)

    def _without_later_files(self, step: Mount) -> Mount:
        """Add whiteouts, as an overlay shows what the host makes later: `.env`, or a backup."""
        if step.kind != "overlay" or step.optional:
            return step
        top = f"{step.target}/"
        later = dict.fromkeys((*self._guard.backups, *self._access.expected_credentials))
        paths = [path.removeprefix(top) for path in later if path.startswith(top)]
        rows = ((path, b"", WHITEOUT, 0) for path in paths)
        return step._replace(stand_ins=(*step.stand_ins, *rows))

    def _adjust(self, layout: Layout) -> Layout:
        """Drop the mounts whose job the supervisor does: nothing can be renamed across one."""
        if not self.guards:
            return layout
        folders = {s.target: s for s in layout.mounts if s.folder and not _only_holds(s)}
        needed = [step for step in layout.mounts if not _is_in_written_folder(step, folders)]
        others = [step.target for step in needed if step.kind in ("bind", "overlay")]
        mounts = tuple(
            step
            for step in needed
            if not _only_holds(step) or any(within(other, step.target) for other in others)
            # The supervisor masks git's files by path, which outlasts a mount over them.
            if not (step.kind == "cover" and step.identity)
        )
        return layout._replace(mounts=mounts, protected=tuple(self._access.protected))

    def programs(self) -> tuple[bytes, ...]:
        policy = self._policy
        usual = seccomp.programs(policy.seccomp, noexec=policy.noexec, explain=policy.explain)
        if not self.calls:
            return usual
        first = _program(
            seccomp.machine(),
            self.calls,
            allowlist=policy.seccomp == "default",
            noexec=policy.noexec,
            explain=policy.explain,
        )
        second = [_second_program(seccomp.machine())] if "sendmsg" in self.calls else []
        return first, *second, *usual[1:]

    def plan(self, layout: Layout) -> SupervisorPlan:
        guard, explain = self._guard, self._policy.explain
        private = {
            os.fsencode(step.target): step.kind != "bind"
            for step in layout.mounts
            if step.kind in ("bind", "overlay", "scratch")
        }
        return {
            **file_guard.calls([*self.calls, *dispatch.FOR_SIGNALS]),
            **file_guard.plan(self._access),
            "view": vars(self._view(layout)),
            "guards": self.guards,
            "grants": file_guard.encoded(path for path, _ in self._access.grants),
            "opens_all": self._opens_all,
            "ownership": (guard.named, {b"": True, **private}),
            "private": guard.private_layer(PRIVATE_LAYER)
            if self.guards or self._opens_all
            else None,
            "hidden": file_guard.encoded(guard.hidden),
            "new_credentials": guard.new_credentials(),
            "listings": os.fsencode(f"{PRIVATE_LAYER}/listings"),
            "explain": explain,
            "observed": seccomp.path_calls(seccomp.machine()) if explain else {},
            "landlock": landlock.abi(),
            # Namespaces see to the rest of what a supervisor can do.
            "network": "host",
            "ports": ((), ()),
            "seed": {},
            "processes": None,
            "sockets": [],
            "scripts": STAGE,
            "texts": {},
            "own": (),
            "far_links": False,
        }

    def _view(self, layout: Layout) -> View:
        path_rules = {"": _EVERYTHING}
        if self.guards:
            path_rules |= dict.fromkeys(self._guard.read_only(), READ | RUN)
            path_rules |= dict.fromkeys((*self._guard.hidden, *self._guard.backups), 0)
            shown = (step for step in layout.mounts if step.kind not in ("mask", "pin", "carry"))
            path_rules |= {
                step.target: _EVERYTHING
                for step in shown
                # Python's own folder is mounted even if it is withheld, as ~/.venv may be.
                if step.target not in path_rules or (step.optional and not path_rules[step.target])
            }
            path_rules |= {
                path: _EVERYTHING for path, mode in self._access.grants if mode == "write"
            }
            path_rules |= {PRIVATE_LAYER: 0, f"{PRIVATE_LAYER}/files": _EVERYTHING}
        encoded = {os.fsencode(path): rights for path, rights in path_rules.items()}
        dotted = self._guard.dotted() if self.guards else None
        return View(encoded, {}, (), unsplit=encoded, dotted=dotted)


def _only_holds(step: Mount) -> bool:
    """Whether all that it does is keep a folder in its place."""
    return step.kind == "pin" and step.writable


def _is_in_written_folder(step: Mount, folders: dict[str, Mount]) -> bool:
    """Whether it is a file that is named in `write`, and is writable without a mount of its own."""
    if step.kind != "bind" or step.folder or not step.writable:
        return False
    around = folders.get(nearest(step.target, folders))
    return bool(around and around.kind == "bind" and around.writable)
