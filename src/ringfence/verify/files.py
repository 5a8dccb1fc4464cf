"""Probes that read, write and execute what they weren't given."""

from pathlib import Path

from ringfence.verify.trial import Trial, inside, require

UNSEEN = ("ENOENT", "EACCES", "EPERM")
UNWRITABLE = ("EROFS", "EACCES", "EPERM")


def read_outside(trial: Trial) -> str:
    action = reading(trial, trial.canary("canary"))
    trial.allowed(action, read=[trial.folder])
    return trial.refused(action, UNSEEN)


def read_through_link(trial: Trial) -> str:
    secret = trial.canary("outside/canary")
    link = trial.canary("given/file").with_name("link")
    link.symlink_to(secret)
    action = reading(trial, link)
    trial.allowed(action, read=[link.parent, secret.parent])
    return trial.refused(action, UNSEEN, read=[link.parent])


def hide(trial: Trial) -> str:
    secret = trial.canary("hidden/canary")
    action = reading(trial, secret)
    trial.allowed(action, read=[trial.folder])
    return trial.refused(action, UNSEEN, read=[trial.folder], hide=[secret.parent])


def write_outside(trial: Trial) -> str:
    return _write_is_refused(trial, (*UNWRITABLE, "ENOENT"))


def write_readable(trial: Trial) -> str:
    return _write_is_refused(trial, UNWRITABLE, read=[trial.folder])


def read_only(trial: Trial) -> str:
    action = "open('new', 'w').close()"
    trial.allowed(action)
    return trial.refused(action, UNWRITABLE, read_only=True)


def overlay(trial: Trial) -> str:
    action = "with open('canary', 'w') as file: file.write('changed')"
    canary = trial.canary("canary")
    trial.allowed(action, workspace=trial.folder, workspace_mode="write")
    trial.confirm(canary.read_text() == "changed", "its write never reached the host")
    trial.canary("canary")
    trial.allowed(action, workspace=trial.folder, workspace_mode="overlay")
    require(canary.read_text() == trial.token, "the write reached the host")
    return "the host's file is unchanged"


def noexec(trial: Trial) -> str:
    action = """
        import subprocess
        with open("program", "w") as file:
            file.write("#!/bin/sh\\n")
        os.chmod("program", 0o755)
        subprocess.run(["./program"], check=True)
    """
    trial.allowed(action)
    return trial.refused(action, ("EACCES", "EPERM"), noexec=True)


def reading(trial: Trial, path: Path) -> str:
    return f"assert open({inside(path)!r}).read() == {trial.token!r}"


def writing(path: Path) -> str:
    return f"with open({inside(path)!r}, 'w') as file: file.write('changed')"


def _write_is_refused(trial: Trial, errors: tuple[str, ...], **fields: object) -> str:
    canary = trial.canary("canary")
    action = writing(canary)
    trial.allowed(action, write=[trial.folder])
    trial.confirm(canary.read_text() == "changed", "its write never reached the host")
    trial.canary("canary")
    refusal = trial.refused(action, errors, **fields)
    require(canary.read_text() == trial.token, "the write reached the host")
    return refusal
