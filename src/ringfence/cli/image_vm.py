"""`ringfence image vm`: prepare the kernel and the first root of the virtual machines."""

import os
import sys

import click

from ringfence.cli.messages import print_json, printable, say
from ringfence.errors import Unavailable
from ringfence.policy import Policy


@click.command("vm")
@click.argument("folder", required=False)
@click.option("--no-boot", is_flag=True, help="Don't boot it, nor save a snapshot.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
def command(folder: str | None, no_boot: bool, as_json: bool) -> None:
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
