"""What can be checked of the manual without running it."""

import ast
import functools
import json
import re
import shlex
import subprocess
import tomllib
from urllib.parse import unquote

import click
import manual
import pytest
import tree_sitter
import tree_sitter_bash

from ringfence.backends import selection
from ringfence.cli.entry import group

DOCS = manual.ROOT / "docs"
INTERNAL = {"RINGFENCE_PACKAGES", "RINGFENCE_TOOLS"}  # ringfence sets these for its own guest.
each_page = pytest.mark.parametrize("page", manual.PAGES, ids=manual.name_of)


@pytest.fixture(autouse=True)
def any_file_exists(monkeypatch):
    for kind in (click.File, click.Path):
        monkeypatch.setattr(kind, "convert", lambda self, value, param, ctx: value)


def commands(node):
    if node.type == "command":
        words = [child for child in node.children if child.type != "variable_assignment"]
        yield shlex.split(b" ".join(word.text for word in words).decode())
    for child in node.children:
        yield from commands(child)


def parse(arguments):
    """As far as the real command gets before it acts."""
    command, context = group, None
    while True:
        context = command.make_context(command.name, list(arguments), parent=context)
        if not isinstance(command, click.Group) or not arguments:
            return
        _, command, arguments = command.resolve_command(context, arguments)


def check_shell(text):
    subprocess.run(["bash", "-n"], input=text, text=True, check=True)
    parser = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))
    for words in commands(parser.parse(text.encode()).root_node):
        if words[0] == "ringfence":
            parse(words[1:])


def check_json(text):
    settings = json.loads(text)
    for server in settings.get("mcpServers", {}).values():
        if server.get("command") == "ringfence":
            parse(server["args"])


CHECKS = {
    "sh": check_shell,
    "python": lambda text: compile(text, "block", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT),
    "toml": tomllib.loads,
    "json": check_json,
    "text": str,
    "haproxy": str,
}


@each_page
def test_each_block_is_what_its_fence_says(page):
    for block in manual.blocks(page):
        assert block.language in CHECKS, f"{page}:{block.line}"
        if not block.runs:
            CHECKS[block.language](block.text)


@pytest.mark.parametrize("line", ["ringfence run --memroy 1g -- ls", "A=1 ringfence image pul x"])
def test_a_wrong_command_line_is_caught(line):
    with pytest.raises(click.UsageError):
        check_shell(f"cd x && {line}")


def test_the_start_page_and_the_guides_skip_only_installs_and_other_peoples_agents():
    for page in [DOCS / "README.md", *DOCS.glob("guides/*.md")]:
        for block in manual.blocks(page):
            if block.language in ("sh", "python") and not (block.runs or block.file):
                assert re.search(r"pip install|^# Needs your agent", block.text), block


def targets(page):
    for link in manual.links(page):
        path, _, anchor = unquote(link).partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_links_and_anchors_resolve(page):
    for path, anchor in targets(page):
        assert path.exists(), path
        assert not anchor or anchor in manual.anchors(path), f"{path}#{anchor}"


def test_the_readme_leads_to_the_start_page_and_that_to_every_other():
    start, readme = DOCS / "README.md", manual.ROOT / "README.md"
    assert start in dict(targets(readme))
    assert set(manual.PAGES) - {start, readme} <= set(dict(targets(start)))


@functools.cache
def source():
    """With each string that is split over lines joined again."""
    text = "".join(path.read_text() for path in manual.ROOT.glob("src/ringfence/**/*.py"))
    return re.sub(r"""["']\n +f?["']""", "", text)


def test_each_message_in_troubleshooting_is_in_the_source():
    """Those are the rows that start with code. `…` stands for a part that varies."""
    messages = re.findall(r"(?m)^\| `(.+?)` \|", (DOCS / "troubleshooting.md").read_text())
    parts = [part.strip() for message in messages for part in message.split("…")]
    assert messages
    assert [part for part in parts if part not in source()] == []


def test_each_variable_that_the_manual_names_is_read_and_each_setting_is_named():
    named = {name for page in manual.PAGES for name in variables(page.read_text())}
    assert named == variables(source()) - INTERNAL


def variables(text):
    return set(re.findall(r"\bRINGFENCE_(?!TEST_)[A-Z0-9_]+", text))


def test_the_threat_model_has_a_row_for_every_back_end():
    rows = re.findall(r"(?m)^\| (.+?) \|", (DOCS / "threat-model.md").read_text())
    assert set(selection.names()) <= set(re.findall(r"`(\w+)`", " ".join(rows)))
