"""`ringfence image`: manages the store of images, and prepares the virtual machines' kernel."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import TypedDict

import click

from ringfence import images
from ringfence.cli.messages import print_json, printable, say
from ringfence.errors import PolicyError, Unavailable
from ringfence.images import folders, limits, sources, store
from ringfence.policy import Policy

_SHORT = slice(len("sha256:"), len("sha256:") + 12)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")


class _ImageReport(TypedDict):
    digest: str
    names: list[str]
    size: int
    architecture: str
    python: str | None


@click.group("image", invoke_without_command=True, subcommand_metavar="COMMAND [ARGS]...")
@click.pass_context
def command(ctx: click.Context) -> None:
    """Import, pull, list or remove the images that sandboxes run.

    \b
    Examples:
      ringfence image pull python:3.12-slim
      ringfence image import app.tar --name app
      ringfence run --image app -- make test
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


@command.command("import")
@click.argument("path")
@click.option("--name", metavar="NAME", help="What to call it, in place of the archive's own tags.")
@_json_option
def import_(path: str, name: str | None, as_json: bool) -> None:
    """Add an OCI or `docker save` archive, or a root folder.

    \b
    Examples:
      ringfence image import app.tar
      ringfence image import ./rootfs --name base
    """
    with _bars() as progress:
        image = images.import_path(path, name, progress)
    _announce(image, as_json)


@command.command("pull")
@click.argument("reference")
@_json_option
def pull(reference: str, as_json: bool) -> None:
    """Fetch an image from a registry, even if its name is in the store.

    \b
    Examples:
      ringfence image pull python:3.12-slim
    """
    with _bars() as progress:
        image = images.pull(reference, progress)
    _announce(image, as_json)


@command.command("list")
@_json_option
def list_(as_json: bool) -> None:
    """Show the images in the store.

    \b
    Examples:
      ringfence image list --json
    """
    store.sweep()
    found = [_report(images.Image.load(each)) for each in store.digests() if store.hold(each)]
    if as_json:
        return print_json({"images": found})
    if not found:
        return say("no images; add one with `ringfence image pull` or `ringfence image import`")
    click.echo(f"{'DIGEST':12}  {'SIZE':>10}  NAMES")
    for each in found:
        names = printable(", ".join(each["names"]))
        click.echo(f"{each['digest'][_SHORT]}  {each['size'] / 2**20:6.1f} MiB  {names}")


@command.command("remove")
@click.argument("names", nargs=-1, required=True, metavar="IMAGE...")
@_json_option
def remove(names: tuple[str, ...], as_json: bool) -> None:
    """Remove images, given by name or digest, with all their names.

    \b
    Examples:
      ringfence image remove python:3.12-slim
      ringfence image remove 3fa9c1d2b7e0
    """
    gone = {digest: store.remove(digest) for digest in dict.fromkeys(map(_digest_of, names))}
    if as_json:
        return print_json({"removed": list(gone), "in_use": [d for d in gone if not gone[d]]})
    for digest, at_once in gone.items():
        later = "; it is in use, so its files stay until a later `ringfence image` command"
        say(f"removed {digest[_SHORT]}{'' if at_once else later}")


def _digest_of(name: str) -> str:
    if digest := store.find(sources.spelling(Policy(image=name).image or name)):
        return digest
    raise PolicyError(f"image: {name!r} is not in the store; see `ringfence image list`")


def _announce(image: images.Image, as_json: bool) -> None:
    if as_json:
        print_json(_report(image))
    else:
        click.echo(image.digest)


def _report(image: images.Image) -> _ImageReport:
    names = [each.name for each in store.names() if each.digest == image.digest]
    sizes = {found.st_ino: found.st_size for _, found in folders.walk(image.root)}
    return {
        "digest": image.digest,
        "names": sorted(names, key=lambda name: (os.path.isabs(name), name)),
        "size": sum(sizes.values()),
        "architecture": image.architecture,
        "python": image.python(),
    }


@contextlib.contextmanager
def _bars() -> Iterator[limits.Progress]:
    if not sys.stderr.isatty():
        yield limits.silent
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TaskID

    tasks: dict[str, TaskID] = {}
    columns = ("{task.description}", BarColumn(), DownloadColumn(binary_units=True))
    with Progress(*columns, console=Console(stderr=True), transient=True) as bars:

        def show(step: str, done: int, total: int | None) -> None:
            if step not in tasks:
                for earlier in bars.task_ids:
                    bars.remove_task(earlier)
                tasks[step] = bars.add_task(step, total=total)
            bars.update(tasks[step], completed=done)

        yield show


@command.command("vm")
@click.argument("folder", required=False)
@click.option("--no-boot", is_flag=True, help="Don't boot it, nor save a snapshot.")
@_json_option
def vm(folder: str | None, no_boot: bool, as_json: bool) -> None:
    """Prepare the guest of the virtual machines, from the distribution's kernel.

    That is the newest one installed, or the one whose package is unpacked in FOLDER.

    \b
    Examples:
      ringfence image vm
      dpkg -x linux-image-*.deb kernel && ringfence image vm kernel
    """
    if sys.platform != "linux":
        raise Unavailable(f"backend: the virtual machines need Linux, and this is {sys.platform}")
    from ringfence.backends.vm import kernels
    from ringfence.sandbox.sync import run

    named = os.environ.get(kernels.SETTING)
    if folder and named:
        say(f"{kernels.SETTING} is set, and sandboxes use that kernel until it isn't")
    kernel = kernels.prepare(folder or named or "/")
    if not no_boot:
        say("booting it, to save a snapshot")
        run(["true"], Policy(isolation="vm")).check()
    if as_json:
        print_json({"kernel": kernel.release, "folder": kernel.folder})
    else:
        click.echo(f"Linux {printable(kernel.release)} is ready, in {printable(kernel.folder)}")
