"""Plans a sandbox's root: what is mounted where, and the Landlock rules that say the same."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from ringfence.linux import landlock
from ringfence.linux.mounts import STAGE, Mount
from ringfence.paths import nearest, within
from ringfence.plan import gitsettings, mount_tree, network_config, python_files, system
from ringfence.plan.access import Access, home_folder, trace
from ringfence.plan.mount_tree import OUR_MODULES, OUR_PROGRAMS, TRUSTED, MountTree, identity
from ringfence.plan.network_config import EXPLICIT_ADDRESS, NetworkConfig
from ringfence.plan.system import Identity
from ringfence.policy import Policy, wanted_home

if TYPE_CHECKING:
    from ringfence.git.shown import ShownFile
    from ringfence.plan.image_root import ImageRoot

LandlockRule = tuple[str, int]
"""A path, and the Landlock access at and beneath it."""

_VAR_TEMP = "/var/tmp"
_STORAGE = ("scratch", "overlay", "bind", "root", "workdir")


class Layout(NamedTuple):
    """The plan of a sandbox's file system, for the back ends that give it its own mounts."""

    mounts: tuple[Mount, ...]
    rules: tuple[LandlockRule, ...]
    cwd: str
    seed: str  # the scratch folder behind a read-only workspace, which `files` are put in
    layer: str  # the scratch folder that holds the workspace's changes
    tools: str  # where its programs reach the gate, if they do
    hidden: tuple[str, ...]
    protected: tuple[str, ...]
    watched: tuple[str, ...]
    env: tuple[tuple[str, str], ...]
    python_files: python_files.PythonFiles
    python: tuple[str, ...] = ()  # in an image, the command that runs Python code
    git_folder: str | None = None  # as in `Access`
    git_layer: str = ""  # the scratch folder that holds the changes to that
    git_files: tuple[ShownFile, ...] = ()
    absent: tuple[str, ...] = ()  # protected paths yet to be made


def plan(
    policy: Policy,
    access: Access,
    user: Identity,
    runtime: system.Runtime,
    disk: str | None,
    network: NetworkConfig,
    tools: bool,
    inside: ImageRoot | None = None,
    var_temp: bool = False,
) -> Layout:
    """Plan the mounts, rules and variables of a sandbox. Later steps override earlier ones.

    `disk` is the host folder for scratch space, if that isn't to be a tmpfs. `inside` is the
    image, if there is one. `var_temp` makes /var/tmp a link to the temp folder.
    """
    home = home_folder()
    real_home, home_links = trace(home)
    tree = MountTree(user)
    for grant in access.grants:
        tree.add_host(
            grant.path, grant.mode, policy, optional="/" in policy.write and grant.mode == "write"
        )
    granted = dict(tree.mounts)
    # A home that the image has is part of its root, with whatever it has installed there.
    has_home = inside and inside.has_folder(home) and (inside.writable or policy.read_only)
    temp = tree.add_scratch(policy, None if has_home else real_home)
    user_site = runtime.python.user_site and os.path.realpath(runtime.python.user_site)
    has_python = not inside or inside.hosts_python
    files = python_files.of(runtime.python if has_python else python_files.NO_PYTHON)
    # Where pip installs, it does so into a private layer.
    venvs = [top for top in files.prefixes if os.path.exists(f"{top}/pyvenv.cfg")]
    layered = [] if policy.read_only or policy.noexec else [*venvs, user_site or ""]
    shown, private, installed, emptied = files.select(access, whole=layered)
    python_paths, python_links = [*shown, *(inside.python_paths if inside else ())], files.links
    own_home = "" if inside or access.workspace else wanted_home(policy)
    if own_home:
        taken_paths = (*granted, *python_paths, *python_links, *home_links)
        tree.add_home(policy, own_home, taken_paths)
    is_home = own_home in tree.mounts and tree.mounts[own_home].source == "workspace"
    cwd = access.workspace or tree.add_workspace(
        policy, inside.workdir if inside else own_home * is_home
    )
    users_home = cwd if own_home else home
    withheld = {path for path in access.withheld if path not in granted}
    # Saving a file by rename detaches a mount that masks it. An overlay's whiteout survives.
    edited = set(private).difference(installed)
    for path in emptied:
        if not tree.shows(path):
            tree.add(Mount("mask", path))
    for path in python_paths:
        # The host runs this Python, so it stays read-only even inside a writable folder.
        around = granted.get(nearest(path, {*granted, *withheld}))
        is_prefix = any(within(path, os.path.realpath(top)) for top in runtime.python.prefixes)
        if path not in tree.mounts and (not around or (around.writable and is_prefix)):
            tree.add_host(path, "overlay" if path in layered else "read", policy, optional=True)
            tree.pin_ancestors(path)
            if path not in layered and any(within(each, path) for each in edited):
                tree.add(tree.mounts[path]._replace(kind="overlay"))
    _add_network_files(tree, network)
    executable = runtime.python.executable
    if inside:
        programs = mount_tree.images_programs(inside, user, home)
    else:
        programs = mount_tree.hosts_programs(user, users_home, executable)
    for step in (*programs, *mount_tree.kernel_files(policy, user)):
        if not tree.around(step.target, granted) and step.target not in tree.mounts:
            tree.add(step)
    _hide_and_protect(tree, access, granted, python_paths)
    _withhold(tree, private)
    hidden = set(access.hidden)
    for link, text in {**home_links, **python_links, **access.links}.items():
        taken = link in tree.mounts or (inside and inside.has_folder(link))
        if not (tree.shows(link) or taken) and (link in python_links or not nearest(link, hidden)):
            tree.add(Mount("link", link, text))
    for step in mount_tree.tool_files(inside.python if inside else (executable,)) if tools else ():
        tree.add(step)
    git_files, git_variables = gitsettings.plan(mount_tree.OURS, policy, access)
    for path, text in git_files.items():
        tree.add(Mount("text", path, text, folder=False))
    if var_temp and not inside and tree.is_free(_VAR_TEMP):
        tree.add(Mount("link", _VAR_TEMP, temp))
    if disk:
        tree.add(Mount("bind", f"{STAGE}/disk", disk, writable=True, identity=identity(disk)))

    mounts = tree.ordered()
    if inside:
        own = [] if cwd in tree.mounts else [_workdir(cwd, policy)]
        mounts = (inside.root(user.switch), *own, *_carried(mounts))
    workspace = next(step for step in mounts if step.target == cwd)
    seed_name, layer = _in_scratch(workspace)
    seed_name = "" if workspace.writable else seed_name
    ours = [OUR_PROGRAMS] if any(within(path, OUR_PROGRAMS) for path in tree.mounts) else []
    usual = inside.search if inside else [os.path.dirname(executable), *system.PATH]
    search = [*ours, *usual]
    search += [f"{home}/.local/bin"] if user_site else []
    env = system.variables(policy, user=user.name, home=users_home, temp=temp, path=search)
    env |= git_variables | system.for_pip(files.interpreter.packages)
    if access.dot_entries_of:
        env |= system.caches(temp)
    if own_home and user_site:  # Python was started with the caller's home, and looks there.
        env["PYTHONUSERBASE"] = f"{home}/.local"
    if inside:
        env |= {"SHELL": inside.shell, **inside.image.env, "PATH": env["PATH"]}
    env |= _service_variables(network, tools, env.get("PYTHONPATH"))
    socket = f"{STAGE}/tools" * tools
    rules = (
        *[(socket, landlock.CONNECT)] * tools,
        *_rules(mounts, granted),
        *([(cwd, landlock.WRITE)] if seed_name else []),
    )
    git_mount = next((step for step in mounts if step.target == access.git_folder), None)
    return Layout(
        mounts=mounts,
        rules=rules,
        cwd=cwd,
        seed=seed_name,
        layer=layer,
        tools=socket,
        hidden=tuple(access.hidden),
        protected=tuple(access.protected),
        watched=tuple(access.watched),
        env=tuple(env.items()),
        python_files=files,
        python=inside.python if inside else (),
        git_folder=access.git_folder,
        git_layer=_in_scratch(git_mount)[1] if git_mount else "",
        git_files=access.git_files,
        absent=access.absent,
    )


def _add_network_files(tree: MountTree, network: NetworkConfig) -> None:
    for step in mount_tree.network_files(network):
        if not tree.shows(step.target):
            tree.add(step)
        elif network.mode == "proxy":
            # The host's /etc is granted, and its own file names a resolver that is out of reach.
            real = os.path.realpath(step.target)
            if os.path.exists(real) or not tree.shows(real):
                tree.add(step._replace(kind="cover", target=real))


def _hide_and_protect(
    tree: MountTree, access: Access, granted: dict[str, Mount], python_paths: list[str]
) -> None:
    for path in access.protected:
        if path not in tree.mounts:
            tree.pin(path)
    tree.hide(access.hidden, keep=python_paths)
    tree.show_git_files(access.git_files)
    for path in (*access.withheld, *filter(os.path.isdir, system.NOT_PROGRAMS)):
        if path not in granted and path not in python_paths:
            tree.mask(path)


def _service_variables(
    network: NetworkConfig, tools: bool, python_path: str | None
) -> dict[str, str]:
    """The variables that lead programs to the proxy, its certificates and the tools."""
    env: dict[str, str] = {}
    if network.mode != "none":
        env |= network_config.variables(TRUSTED)
    if network.mode == "proxy":
        env["RINGFENCE_PROXY"] = EXPLICIT_ADDRESS
    if tools:
        env["PYTHONPATH"] = ":".join(filter(None, [OUR_MODULES, python_path]))
    return env


def _withhold(tree: MountTree, private: list[str]) -> None:
    """Mask the user's own files among Python's. A private layer leaves them out, at less cost."""
    for path in private:
        around = tree.around(path)
        if around and path not in tree.mounts and os.path.lexists(path):
            is_needed = any(within(target, path) for target in tree.mounts)
            tree.mask(path)
            if around.kind == "overlay" and around.optional and not is_needed:
                tree.add(tree.mounts[path]._replace(optional=True))


def _workdir(path: str, policy: Policy) -> Mount:
    return Mount("workdir", path, "image", not policy.read_only, policy.noexec, fresh=True)


def _carried(mounts: tuple[Mount, ...]) -> Iterator[Mount]:
    """`mounts`, each followed by the step that brings it from the template to an image's root."""
    outer = STAGE
    for step in mounts:
        yield step
        if step.fresh or within(step.target, outer) or within(step.target, STAGE):
            continue
        if step.kind == "link":  # A root that is borrowed may lack it.
            yield step._replace(fresh=True)
        else:
            outer = step.target
            yield Mount("carry", step.target, folder=step.folder, fresh=True)


def _in_scratch(workspace: Mount) -> tuple[str, str]:
    """The folders in scratch space that hold the whole workspace, and its changes."""
    if workspace.kind == "workdir":
        name, below = workspace.source, workspace.target
    elif workspace.kind == "overlay":
        name, below = workspace.name, ""
    else:
        return (workspace.source, workspace.source) if workspace.kind == "scratch" else ("", "")
    return f"{name}.merged{below}", f"{name}.upper{below}"


def own_folders(mounts: tuple[Mount, ...]) -> dict[str, str]:
    """By target, the folders in scratch space that a second box can share."""
    return {
        step.target: step.source if step.kind == "scratch" else f"{step.name}.merged"
        for step in mounts
        if step.kind in ("scratch", "overlay", "root") and step.target != STAGE
    }


def _rules(mounts: tuple[Mount, ...], granted: dict[str, Mount]) -> Iterator[LandlockRule]:
    yield "/", landlock.READ
    yield "/dev", landlock.WRITE_FILE
    for step in mounts:
        if step.kind == "proc":
            yield step.target, landlock.WRITE if step.writable else landlock.READ
        elif step.kind in _STORAGE and step.writable and not step.target.startswith(f"{STAGE}/"):
            yield step.target or "/", landlock.WRITE
        # A socket of the host's is a service: naming its folder doesn't open it.
        if step.target in granted and step.kind == "bind" and not step.folder:
            yield step.target, landlock.CONNECT | landlock.READ
