"""Lists the public surface, a promise to a line. Run it to add what is new to surface.txt."""

import ast
import dataclasses
import functools
import importlib
import inspect
import re
from pathlib import Path

import click

import ringfence
from ringfence.backends import selection
from ringfence.cli.entry import group
from ringfence.policy.fields import FIELDS, PRESETS

LISTING = Path(__file__).with_name("surface.txt")
PACKAGE = Path(ringfence.__file__).parent

MODULES = ("ringfence", "ringfence.aio", "ringfence.approval")
# Imported by name in the manual.
OTHER_NAMES = {"ringfence.events": "Request", "ringfence.gate": "Grant beneath mail_to"}
# Public calls return these. Their members are promised, but not their modules or constructors.
RETURNED = {
    "ringfence.workspace.refs": "RefChange",
    "ringfence.result": "CellError Denial Usage",
    "ringfence.sandbox.files.api": "AsyncFiles FileInfo Files",
    "ringfence.sandbox.process": "AsyncProcess",
}
READY_MADE = {"Grant", "Process", *" ".join(RETURNED.values()).split()}
PROTOCOLS = {"__init__", "__call__", "__enter__", "__aenter__", "__await__", "__iter__"}
# Only ringfence's own code reads these, inside a sandbox.
PRIVATE_VARIABLES = {"RINGFENCE_PACKAGES", "RINGFENCE_TOOLS"}


def shown(value):
    return f"frozenset({sorted(value)})" if isinstance(value, frozenset) else repr(value)


def signature(function):
    """Without annotations, which each Python prints in its own way."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def is_async(function):
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


def python_name(path, value):
    if inspect.isclass(value):
        yield from python_class(path, value)
    elif callable(value):
        yield f"{path}{signature(value)}" + " async" * is_async(value)
    else:
        yield f"{path} = {shown(value)}"


def python_class(path, kind):
    bases = [each.__name__ for each in kind.__bases__ if issubclass(each, BaseException)]
    yield f"{path}: class" + "".join(f", a kind of {name}" for name in bases)
    if inspect.isabstract(kind):  # On one line, since one more would break every subclass.
        yield f"{path}: subclasses define {', '.join(sorted(kind.__abstractmethods__))}"
    fields = getattr(kind, "_fields", ())
    if dataclasses.is_dataclass(kind):
        fields = [each.name for each in dataclasses.fields(kind)]
    if fields and kind.__name__ not in READY_MADE:
        yield f"{path}{signature(kind)}"
    for name in dict.fromkeys([*fields, *inspect.get_annotations(kind), *vars(kind)]):
        value = vars(kind).get(name)
        is_hidden = name == "__init__" and (fields or kind.__name__ in READY_MADE)
        if is_hidden or (name.startswith("_") and name not in PROTOCOLS):
            continue
        if isinstance(value, classmethod | staticmethod) or inspect.isfunction(value):
            yield from python_name(f"{path}.{name}", getattr(kind, name))
        elif name not in fields and isinstance(value, bool | int | float | frozenset):
            yield f"{path}.{name} = {shown(value)}"
        else:
            yield f"{path}.{name}"


def names_in(module, names=None):
    loaded = importlib.import_module(module)
    for name in names or loaded.__all__:
        yield from python_name(f"{module}.{name}", getattr(loaded, name))


def library():
    for module in MODULES:
        yield from names_in(module)
    for module, names in OTHER_NAMES.items():
        yield from names_in(module, names.split())
    for module, names in RETURNED.items():
        for line in names_in(module, names.split()):
            if not line.endswith(": class"):
                yield line.removeprefix(f"{module}.")
    for key in ringfence.Result(reason="exited", message="").to_dict():
        yield f"ringfence.Result.to_dict()[{key!r}]"


def policy():
    for name, field in FIELDS.items():
        yield f"field {name} {field.kind.metavar} = {field.show(field.default) or 'empty'}"
    for name, fields in PRESETS.items():
        yield f"preset {name}"
        yield from (f"preset {name}: {key} = {value!r}" for key, value in fields.items())


def back_ends():
    yield from (f"back end {name}" for name in selection.names())
    yield f"entry points in {selection.GROUP}"
    yield from names_in("ringfence.backends.base")


def command_line(command=group, path="ringfence"):
    yield path
    context = click.Context(command)
    if takes_policy := {each.name for each in command.params} >= set(FIELDS):
        yield f"{path} [POLICY FLAGS]"
    for each in command.params:
        is_shared = takes_policy and each.name in (*FIELDS, "policy_file", "preset")
        owner = "[POLICY FLAGS]" if is_shared else path
        if isinstance(each, click.Argument):
            yield f"{owner} {each.metavar or each.name.upper()}" + " (required)" * each.required
            continue
        choices = "|".join(getattr(each.type, "choices", ())) or each.metavar or "VALUE"
        takes = "" if each.is_flag else f" {'VALUE' if is_shared else choices}"
        takes += " (repeatable)" * each.multiple + " (required)" * each.required
        if not each.is_flag and isinstance(each.default, str | int) and each.default != "":
            takes += f" = {each.default}"
        yield from (f"{owner} {flag}{takes}" for flag in each.opts + each.secondary_opts)
    for name in command.list_commands(context) if isinstance(command, click.Group) else ():
        yield from command_line(command.get_command(context, name), f"{path} {name}")


def variables():
    text = "".join(path.read_text() for path in PACKAGE.rglob("*.py"))
    return sorted(set(re.findall(r"""["'](RINGFENCE_\w+)["']""", text)) - PRIVATE_VARIABLES)


def routes():
    from ringfence.server.e2b.app import ROUTES

    for route in ROUTES:
        yield f"{route.method} {route.path} -> {route.status}, auth: {route.auth}"
        yield from (f"{route.method} {route.path}?{name}" for name in route.query)


def mcp_tools():
    from ringfence.server.mcp.tools import Tool

    for tool in Tool.__subclasses__():
        yield f"tool {tool.name}" + " (read-only)" * tool.read_only
        schema = tool.model_json_schema()
        for name, field in schema["properties"].items():
            types = "|".join(each["type"] for each in field.get("anyOf", [field]))
            default = f" = {field['default']!r}" if "default" in field else ""
            yield f"tool {tool.name} {name}: {types}{default}"


def integrations():
    """Read from the source, since importing the frameworks takes many seconds."""

    def function(path, node):
        for argument in ast.walk(node.args):
            if isinstance(argument, ast.arg):
                argument.annotation = None
        mark = " async" * isinstance(node, ast.AsyncFunctionDef)
        return f"{path}.{node.name}({ast.unparse(node.args)}){mark}"

    functions = ast.FunctionDef | ast.AsyncFunctionDef
    for file in sorted(PACKAGE.glob("integrations/[a-z]*.py")):
        module, text = f"ringfence.integrations.{file.stem}", file.read_text()
        public = ast.literal_eval(re.search(r"(?ms)^__all__ = (\[.*?\])", text)[1])
        for node in ast.parse(text).body:
            if isinstance(node, functions) and node.name in public:
                yield function(module, node)
            elif isinstance(node, ast.ClassDef) and node.name in public:
                yield f"{module}.{node.name}: class, a kind of {ast.unparse(node.bases[0])}"
                for each in node.body:
                    if isinstance(each, functions) and re.match("[a-z]|__init__", each.name):
                        yield function(f"{module}.{node.name}", each)


SECTIONS = {
    "Library": library,
    "Policy": policy,
    "Command line": command_line,
    "Environment variables": variables,
    "HTTP routes": routes,
    "MCP tools": mcp_tools,
    "Integrations": integrations,
    "Back ends, and their plug-in interface": back_ends,
}


@functools.cache
def documented_words():
    top = Path(__file__).parents[2]
    pages = {top / "README.md", *top.glob("docs/**/*.md")} - {top / "docs/architecture.md"}
    return {word for page in pages for word in re.findall(r"\w+", page.read_text())}


def is_documented(line):
    """A Python name is a promise only if the user docs show it."""
    dotted = re.match(r"\w+(?:\.\w+)*\.(\w+)", line)
    # The docs make that module's docstrings the reference.
    if not dotted or line.startswith("ringfence.backends.base."):
        return True
    return dotted[1] in PROTOCOLS or dotted[1] in documented_words()


def current(title):
    return list(dict.fromkeys(filter(is_documented, SECTIONS[title]())))


def recorded():
    blocks = (block.strip().split("\n") for block in re.split("(?m)^## ", LISTING.read_text())[1:])
    return {title: lines for title, *lines in blocks}


if __name__ == "__main__":
    old, text = recorded(), LISTING.read_text().partition("\n## ")[0]
    for title in SECTIONS:
        # What has gone stays listed, so that only a deliberate edit ends a promise.
        lines = dict.fromkeys([*current(title), *old.get(title, ())])
        text += "\n".join([f"\n## {title}", *lines, ""])
    LISTING.write_text(text)
