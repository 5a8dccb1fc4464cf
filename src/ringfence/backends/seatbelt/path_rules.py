"""Decides which of a Mac's paths a box may read and write. It runs in the caller."""

import os
from collections.abc import Iterator

from ringfence.backends.directories import Directories
from ringfence.backends.seatbelt.profile import HIDE, LOCK, READ, SHOW, WRITE, PathRule
from ringfence.paths import within
from ringfence.plan import python_files, system
from ringfence.plan.access import Access, home_folder, trace
from ringfence.platform.darwin_paths import DATA_VOLUME, spelling
from ringfence.policy import Policy

HOMEBREW = ("/opt/homebrew", "/usr/local")
# Not all of a prefix, whose var and etc hold databases and their passwords.
_INSTALLED = (
    "bin sbin lib libexec include share opt Cellar Frameworks go etc/ca-certificates etc/openssl@3"
)
# Not all of /System, beneath which the user's whole disk is mounted a second time.
_SYSTEM = (
    "/bin /sbin /usr/bin /usr/sbin /usr/lib /usr/libexec /usr/share /nix/store /System/Library "
    "/System/Cryptexes /System/Volumes/Preboot/Cryptexes /Library/Apple /Library/Perl "
    "/Library/Developer/CommandLineTools /Library/Java/JavaVirtualMachines /Applications/Xcode.app "
    "/Library/Preferences/com.apple.dt.Xcode.plist /var/db/dyld /var/db/timezone "
    "/var/db/xcode_select_link /var/select /var/select/sh /var/select/developer_dir /etc/localtime "
    "/etc/passwd /etc/group /etc/protocols /etc/services /etc/shells /etc/ssl/cert.pem "
    "/etc/ssl/openssl.cnf /etc/apache2/mime.types"
)
_FOR_HOST_NETWORK = "/etc/hosts /etc/resolv.conf"
_LINKS = ("/tmp", "/etc", "/var", f"{DATA_VOLUME}/Users", f"{DATA_VOLUME}/private")
# Beneath the home folder, unless the policy names them.
_GUARDED = {
    "Library/LaunchAgents": LOCK,
    "Library/Cookies": HIDE,
    "Library/Application Support/Google/Chrome": HIDE,
    "Library/Application Support/BraveSoftware": HIDE,
    "Library/Application Support/Firefox": HIDE,
}
_OUR_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def of_host(
    policy: Policy, access: Access, python: system.Interpreter
) -> tuple[list[PathRule], list[str]]:
    """The rules that all of a blueprint's boxes have, and the links on the way to them."""
    programs = [*_SYSTEM.split(), *(f"{top}/{n}" for top in HOMEBREW for n in _INSTALLED.split())]
    programs += _FOR_HOST_NETWORK.split() * policy.host_network
    files = python_files.of(python)
    needed, private, *_ = files.select(access)
    # `select` assumes that all of /usr is readable, which it isn't here.
    needed += [path for path in (*python.prefixes, *python.packages) if within(path, "/usr/local")]
    links = {*access.links, *files.links}
    rules = [PathRule(DATA_VOLUME, HIDE)]
    for path in filter(os.path.exists, (*programs, *needed, _OUR_PACKAGE)):
        real, on_the_way = trace(path)
        links.update(on_the_way)
        hidden = any(within(real, each) for each in access.hidden)
        # The guest can't start without its Python.
        if real not in HOMEBREW and not (hidden and path in programs):
            rules.append(PathRule(real, SHOW))
    for path, mode in access.grants:
        rules.append(PathRule(path, WRITE if mode == "write" and not policy.read_only else READ))
    rules += [PathRule(path, LOCK) for path in access.protected]
    rules += [PathRule(path, HIDE) for path in (*access.hidden, *access.withheld, *private)]
    # A profile can't show a masked copy, so a file with a token is closed where it isn't copied.
    rules += [PathRule(path, HIDE) for path in access.with_tokens()]
    home, named = os.path.realpath(home_folder()), {grant.path for grant in access.grants}
    guarded = (PathRule(f"{home}/{name}", mode) for name, mode in _GUARDED.items())
    rules += [rule for rule in guarded if rule.path not in named]
    spelt = [PathRule(spelling(path), mode) for path, mode in rules]
    return spelt, sorted({*_LINKS, *map(spelling, links)})


def of_box(access: Access, directories: Directories) -> Iterator[PathRule]:
    # Another box's folder stays closed even to a policy that opens all the rest.
    yield PathRule(spelling(os.path.dirname(os.path.dirname(directories.root))), HIDE)
    yield from (PathRule(spelling(path), READ) for path in directories.roots)
    yield from (PathRule(spelling(path), WRITE) for path in directories.own)
