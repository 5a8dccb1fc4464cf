"""The names of files that hold credentials. Nothing here looks at a disk."""

from __future__ import annotations

import re
from collections.abc import Iterable

# These are credentials wherever they lie, in a project as in the home folder.
_ANYWHERE = (
    ".ssh .gnupg .aws .azure .kube .oci .netrc _netrc .git-credentials .npmrc .yarnrc.yml .pypirc "
    ".pgpass .my.cnf .mylogin.cnf .s3cfg .boto .vault-token .password-store .terraformrc "
    ".terraform.d .condarc .databrickscfg .sentryclirc .kaggle .Renviron .secrets "
    ".cargo/credentials .cargo/credentials.toml .gem/credentials .m2/settings.xml "
    ".composer/auth.json .config/gcloud .config/gh .config/glab-cli .config/hub .config/op "
    ".config/rclone .config/sops .config/doctl .config/git/credentials "
    ".config/containers/auth.json"
).split()
IN_HOME = (
    *_ANYWHERE,
    *(
        ".docker .pki .mozilla .thunderbird .Xauthority .bash_history .zsh_history "
        ".python_history .psql_history .gradle/gradle.properties .config/google-chrome "
        ".config/chromium .config/BraveSoftware .local/share/keyrings .cache/huggingface/token "
        ".cache/huggingface/stored_tokens .claude .claude.json .codex .gemini .pip .config/pip "
        ".config/uv .config/pypoetry .config/conda .local/share/uv/credentials Library/Keychains"
    ).split(),
)
"""Credential stores that stay hidden even when the home folder's other dot entries are shown."""

_IN_PROJECT = (
    *_ANYWHERE,
    *(
        ".docker/config.json .dockercfg .streamlit/secrets.toml .envrc.local .envrc.private "
        ".dev.vars pip.conf id_rsa id_dsa id_ecdsa id_ed25519"
    ).split(),
)
_BY_NAME: dict[str, list[str]] = {}
for _path in map(str.lower, _IN_PROJECT):
    _BY_NAME.setdefault(_path.rpartition("/")[2], []).append(f"/{_path}")

_TEMPLATES = frozenset("example examples sample samples template tmpl tpl dist schema".split())
# Programs that read such a file are named after it, as in .env.d.ts and .env.py.
_SOURCES = (".d.ts", ".py", ".md")
_PACKAGES = ("node_modules", "site-packages", "dist-packages")


def is_template(name: str) -> bool:
    return not _TEMPLATES.isdisjoint(re.split("[._-]", name.lower()))


def is_variables_file(name: str) -> bool:
    """Whether it is named like `.env`, `.env.local` or `prod.env`, and is no template."""
    name = name.lower()
    if not (name.endswith(".env") or name.startswith((".env.", ".env-", ".env_", ".env~"))):
        return False
    return not (is_template(name) or name.endswith(_SOURCES))


def candidates(names: Iterable[str]) -> list[str]:
    """A cheap filter on one folder's names. `is_credential` makes the decision."""
    return [name for name in names if ".env" in (lower := name.lower()) or lower in _BY_NAME]


def is_credential(path: str) -> bool:
    """Whether a project's file has a credential's name and is outside installed packages."""
    *folders, name = path.split("/")
    # In .git, a branch may well be called prod.env.
    if ".git" in folders or any(folder in _PACKAGES for folder in folders[:-1]):
        return False
    endings = tuple(_BY_NAME.get(name.lower(), ()))
    return is_variables_file(name) or f"/{path.lower()}".endswith(endings)


def made_from(template: str) -> str | None:
    """The credential that a project's file is a pattern for, as `.env.example` is for `.env`."""
    path, _, ending = template.rpartition(".")
    return path if ending.lower() in _TEMPLATES and is_credential(path) else None
