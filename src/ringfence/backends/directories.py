"""One box's folders on the host: its home, its temp folders, and a copy of each overlay grant.

Every back end uses these but native and gvisor, which mount overlays. It runs in the caller.
"""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType

from ringfence import guest, safefs
from ringfence.backends import scratch
from ringfence.backends.box import Box, Storage
from ringfence.backends.meter import DiskUsage
from ringfence.backends.replica import OTHER_WAYS, Copier, Manifest, Replica
from ringfence.errors import SandboxError
from ringfence.git.shown import ShownFile
from ringfence.guest.streams import write_all
from ringfence.paths import nearest, within
from ringfence.plan import gitsettings, network_config, packages, protected, system
from ringfence.plan.access import Access, home_folder
from ringfence.plan.network_config import NetworkConfig
from ringfence.policy import Policy


class Directories:
    """Makes a new folder in `parent`, with a copy of each overlay grant, so it may block.

    With `beside`, it shares that box's files. With `owner`, a uid and gid, all that programs may
    write is given to that user; a later chown would make every file look changed. `advice` is
    for a folder that can't be copied. With `redirects`, a supervisor leads programs from the real
    paths to the copies, so they are never told of those.
    """

    def __init__(
        self,
        policy: Policy,
        access: Access,
        parent: str,
        beside: Directories | None = None,
        *,
        owner: tuple[int, int] | None = None,
        advice: str = OTHER_WAYS,
        redirects: bool = False,
    ) -> None:
        self._policy, self._access, self._beside, self.owner = policy, access, beside, owner
        self._real_home = os.path.realpath(home_folder())
        self.root = f"{parent}/{scratch.make(parent)}"
        self._shared = shared = beside.root if beside else self.root
        self.roots = [self.root, shared] if beside else [self.root]
        """What must be readable inside."""
        self.home, self.temp, self.shm = f"{shared}/home", f"{shared}/tmp", f"{shared}/shm"
        self.run = f"{self.root}/run"
        self.tools = f"{self.run}/tools"
        """Where the tools socket is to be. It may be too long to bind but from within `run`."""
        # Copies keep their places relative to each other, as a worktree and its repository must.
        self.copy, self._redirects = f"{shared}/copy", redirects
        self.copies = {path: self.copy + path for path, mode in access.grants if mode == "overlay"}
        self.links_out: list[tuple[str, str]] = beside.links_out if beside else []
        """The real path and the text of each copied link that may lead out of its copy."""
        self.cwd = self.inside(access.workspace) if access.workspace else f"{shared}/workspace"
        self._packages = f"{shared}/python"
        scratch_cwd = [] if access.workspace else [self.cwd]
        kept = [self.home, self._packages, *scratch_cwd]
        self.own = [self.temp, self.shm, self.run]
        self.own += [] if policy.read_only else [*kept, *self.copies.values()]
        self._manifests: dict[str, Manifest] = beside._manifests if beside else {}
        self._git_files: tuple[ShownFile, ...] = beside._git_files if beside else access.git_files
        self._copied_ns: int = beside._copied_ns if beside else 0
        self._has_packages: bool = beside._has_packages if beside else False
        self._links: set[tuple[str, str]] = set()
        """Those that `_link_grants` made: a folder of the box's, and the path from there."""
        self._disk_usage: DiskUsage | None = None
        self._made: dict[str, list[str]] = {self.root: []}
        """The folders that the box starts with, each with the names of its entries."""
        try:
            for folder in [self.run] if beside else [self.temp, self.shm, self.run, *kept]:
                self.add_folder(folder)
            if self.copies and not beside:
                self._copy(advice)
            self._link_grants()
        except BaseException:
            self.remove()
            raise

    def add_folder(self, path: str, *, given: bool = True) -> None:
        """Make a folder before the box starts. With `given`, it is the `owner`'s."""
        os.mkdir(path)
        self._note(path)
        self._made[path] = []
        if given:
            self._give(path)

    def inside(self, real_path: str) -> str:
        """Where a program finds the host's `real_path`."""
        around = [grant for grant in self._access.grants if within(real_path, grant.path)]
        is_copied = around and max(around, key=lambda grant: len(grant.path)).mode == "overlay"
        return f"{self._shared}/copy{real_path}" if is_copied else real_path

    def variables(
        self, user: str, interpreter: system.Interpreter, network: NetworkConfig, tools: bool
    ) -> dict[str, str]:
        """The whole environment but for the proxy's address. Call it once, before the start."""
        policy, python = self._policy, interpreter.executable
        programs, modules = f"{self.root}/bin", f"{self.root}/modules"
        files, env = gitsettings.plan(self.root, policy, self._access, self.inside)
        links: dict[str, str] = {}
        # The home folder may be a repository. And above a subfolder's copy there is only the git
        # folder's, so git would take all the other files of that repository for deleted.
        above = [os.path.dirname(self.cwd)] if self.copies else []
        env["GIT_CEILING_DIRECTORIES"] = ":".join([self._shared, *above])
        env |= system.for_pip(interpreter.packages)
        search = [os.path.dirname(python), *system.PATH]
        if not (self._beside or policy.read_only):
            self._has_packages = True
            top = self._packages
            layer = packages.files(
                top, interpreter, self.inside if self.copies and not self._redirects else str
            )
            self._write(layer, packages.links(top, interpreter))
        if self._has_packages:
            search.insert(0, f"{self._packages}/bin")
            files[f"{modules}/sitecustomize.py"] = packages.sitecustomize(
                self._packages, interpreter
            )
            env["RINGFENCE_PACKAGES"] = packages.site_folder(self._packages, interpreter)
        else:
            if interpreter.user_site:
                env["PYTHONUSERBASE"] = interpreter.user_site.rpartition("/lib/")[0]
            links = {f"{programs}/{name}": python for name in ("python", "python3")}
            # Through a link from elsewhere, a virtual environment's Python would forget it is one.
            links = {} if os.path.exists(f"{search[0]}/python") else links
        if tools:
            module = f"{modules}/ringfence_tools.py"
            with open(os.path.join(os.path.dirname(guest.__file__), "tools.py")) as source:
                files[module] = source.read()
            files[f"{programs}/ringfence-tool"] = system.runner(python, "-I", "-S", module)
            env["RINGFENCE_TOOLS"] = self.tools
        if network.mode != "none" and (trusted := network.certificates + network.authority):
            files[bundle := f"{self.root}/certificates.pem"] = trusted
            env |= network_config.variables(bundle)
        self._write(files, links)
        env |= {"PYTHONPATH": modules} if tools or self._has_packages else {}
        search = [programs] * bool(tools or links) + search
        if interpreter.user_site:
            search.append(f"{home_folder()}/.local/bin")
        home = self._real_home
        is_granted = any(within(home, grant.path) for grant in self._access.grants)
        home = (home if self._redirects else self.inside(home)) if is_granted else self.home
        if self._access.dot_entries_of:
            env |= system.caches(self.temp)
        return env | system.variables(policy, user=user, home=home, temp=self.temp, path=search)

    def disk_usage(self, written: Sequence[str]) -> DiskUsage:
        """Measures what is added here and in the host's `written` paths."""
        copies = [f"{self._shared}/copy"] if self.copies else []
        self._disk_usage = DiskUsage(written, self.roots, copies, self._copied_ns)
        if self._beside and self._beside._disk_usage:
            self._disk_usage.follow(self._beside._disk_usage)
        return self._disk_usage

    def open_layer(self) -> Replica | None:
        """What `Storage.open_layer` returns."""
        workspace = self._access.workspace
        if workspace and workspace not in self.copies:
            return None
        return self._open_replica(workspace, self.cwd)

    def open_git_layer(self) -> Replica | None:
        """What `Storage.open_git_layer` returns."""
        folder = self._access.git_folder or ""
        return self._open_replica(folder, self.copies[folder]) if folder in self.copies else None

    def _open_replica(self, real: str | None, copy: str) -> Replica:
        manifest = self._manifests.get(real or "", {})
        try:
            return Replica(safefs.open_folder(copy), manifest, git_files=self._git_files)
        except OSError as error:
            raise SandboxError(f"could not open the sandbox's workspace: {error}") from None

    def remove(self) -> None:
        """Call it when no process of the box is left. What stays is swept with `parent`."""
        for top, path in self._links if self._beside else ():
            with contextlib.suppress(OSError), self._beneath(top, path) as (folder, name):
                os.readlink(name, dir_fd=folder)
                os.unlink(name, dir_fd=folder)
        self._remove_as_made(self.root, self.root, None)
        scratch.discard(self.root)

    def _remove_as_made(self, path: str, name: str, parent: int | None) -> None:
        """Remove what the box has left as it was made. That needs no listing, so it is quicker."""
        with contextlib.suppress(OSError):
            if entries := self._made[path]:
                with safefs.Closing(safefs.open_folder(name, parent)) as folder:
                    for entry in entries:
                        if (inner := f"{path}/{entry}") in self._made:
                            self._remove_as_made(inner, entry, folder)
                        else:
                            os.unlink(entry, dir_fd=folder)
            os.rmdir(name, dir_fd=parent)

    def _note(self, path: str) -> None:
        folder, _, name = path.rpartition("/")
        self._made[folder].append(name)

    def _copy(self, advice: str) -> None:
        access = self._access
        # A grant inside a copied folder has a mode of its own, so a link leads to the real one.
        links = {path: path for path, _ in access.grants if path not in self.copies}
        omitted = {*access.hidden, *access.withheld, *self.copies, os.path.dirname(self.root)}
        if self._redirects:  # The supervisor leads to a nested grant, so no link is needed.
            omitted, links = omitted | links.keys(), {}
        texts = protected.git_pointers(access.workspace or "")
        copier = Copier(
            omitted, links, texts, self.owner, advice, self._git_files, access.is_new_credential
        )
        for path in sorted(self.copies):
            self._manifests[path] = copier.copy(path, self.copies[path])
        self.links_out = copier.links_out
        self._refresh_indexes(copier)
        self._copied_ns = copier.settle(self.root)

    def _refresh_indexes(self, copier: Copier) -> None:
        for root, manifest in self._manifests.items():
            for folder in (folder for folder, names in manifest.items() if ".git" in names):
                top = f"{root}/{folder}".rstrip("/")
                own = os.path.realpath(protected.own_git_folder(top))
                holder = nearest(own, self._manifests)
                stamps = self._manifests.get(holder, {}).get(own[len(holder) + 1 :], {})
                if stamps.get("index"):
                    copies = (top, self.inside(top)), f"{self.inside(own)}/index"
                    stamps["index"] = copier.refresh_index(*copies) or stamps["index"]

    def _link_grants(self) -> None:
        """In the box's own home and temp folders, link to the grants that lie in the host's.

        A program may reach a grant a name at a time, as `mkdir -p` does, and so pass through them.
        """
        access, own = self._access, {self._real_home: self.home}
        paths = {*(grant.path for grant in access.grants), *access.links}
        if self._redirects:
            own = {"/tmp": self.temp, "/dev/shm": self.shm} | own
            paths.add(self._shared)
        for path, (usual, top) in itertools.product(sorted(paths), own.items()):
            if path != usual and within(path, usual):
                name = os.path.relpath(path, usual)
                target = path if path == self._shared else self.inside(os.path.realpath(path))
                # It fails beneath a link that was made already, which leads there too.
                with contextlib.suppress(OSError), self._beneath(top, name) as (folder, last):
                    os.symlink(target, last, dir_fd=folder)
                    self._links.add((top, name))

    @contextlib.contextmanager
    def _beneath(self, top: str, path: str) -> Iterator[tuple[int, str]]:
        """The folder and name of `path`. The box beside may have put links on the way."""
        above, name = os.path.split(path)
        with (
            safefs.Closing(safefs.open_folder(top)) as start,
            safefs.folder_at(start, above, make=self._make_folder) as folder,
        ):
            yield folder, name

    def _make_folder(self, name: str, parent: int) -> None:
        os.mkdir(name, dir_fd=parent)
        self._give(name, parent)

    def _write(self, files: Mapping[str, str], links: Mapping[str, str]) -> None:
        folders = set()
        for path in (*files, *links):
            while (path := path.rpartition("/")[0]) not in (self.root, self._packages):
                folders.add(path)
        for folder in sorted(folders):
            self.add_folder(folder, given=within(folder, self._packages))
        for path, text in files.items():
            mode = 0o755 if text.startswith("#!") else 0o644
            with safefs.Closing(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)) as fd:
                write_all(fd, os.fsencode(text))
                if self.owner and within(path, self._packages):
                    os.fchown(fd, *self.owner)
            self._note(path)
        for path, target in links.items():
            os.symlink(target, path)
            self._note(path)

    def _give(self, path: str, folder: int | None = None) -> None:
        if self.owner:
            os.chown(path, *self.owner, dir_fd=folder, follow_symlinks=False)


class DirectoryStorage(Storage):
    """The storage of a box whose files are in its `Directories`."""

    def __init__(
        self,
        directories: Directories,
        cwd: str,
        *,
        private_layer: str = "",
        stand_ins: Mapping[str, str] = MappingProxyType({}),
        mount_points: scratch.MountPoints | None = None,
    ) -> None:
        """`stand_ins` are the scratch folders that stand in for the host's, by the path inside."""
        self.directories, self.cwd = directories, cwd
        self._private_layer, self._stand_ins = private_layer, stand_ins
        self._mount_points = mount_points

    def open_layer(self) -> Replica | None:
        return self.directories.open_layer()

    def open_git_layer(self) -> Replica | None:
        return self.directories.open_git_layer()

    def open_private_layer(self) -> int | None:
        if not self._private_layer:
            return None
        from ringfence.linux import calls  # Only Linux has a supervisor.

        with safefs.Closing(calls.locate(calls.AT_FDCWD, self._private_layer)) as found:
            return os.open(".", os.O_RDONLY, dir_fd=found)

    def open_scratch(self) -> dict[str, int]:
        return scratch.open_each(dict(self._stand_ins))

    def withdraw(self, *, was_ready: bool) -> None:
        if self._mount_points and was_ready:  # Before READY, the wrapper may still be making them.
            self._mount_points.erase()

    def remove(self) -> None:
        self.withdraw(was_ready=True)
        self.directories.remove()


def directories_of(box: Box | None) -> Directories | None:
    """Those of the box that another is to be started beside."""
    if box is None:
        return None
    assert isinstance(box.storage, DirectoryStorage)
    return box.storage.directories
