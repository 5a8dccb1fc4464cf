"""Finds every simple command in a bash line.

tree-sitter's grammar is made for editors: it skips some substitutions, and joins or splits some
words as bash doesn't. So it gives only the shape. Each token, and each gap between two, is checked
against bash's own rules, and a line on which the two would differ is refused.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from ringfence.rules import words
from ringfence.rules.builtins import KEYWORDS
from ringfence.rules.refusal import Budget, unknowable, unreadable
from ringfence.rules.words import Word

_SIMPLE = {"command", "declaration_command", "unset_command", "variable_assignments"}
_REDIRECTS = {"file_redirect", "heredoc_redirect", "herestring_redirect"}
_CHAINS = {"list", "pipeline", "negated_command"}
_KEYWORDED = {"compound_statement", "negated_command"}  # Elsewhere, { } and ! are operators.
_BLOCKS = {"program", "compound_statement", "subshell", "do_group", "command_substitution"}
_EXPANSIONS = {"simple_expansion", "expansion", "arithmetic_expansion", "command_substitution"}
_PARTS = {"command_name", "concatenation", "variable_assignment", "brace_expression", "number"}
_QUOTED = {"string", "raw_string", "ansi_c_string", "translated_string"}
_WORDS = _EXPANSIONS | _PARTS | _QUOTED | {"word", "process_substitution"}
# Another shell reads these differently: to dash, ((a)) runs a.
_BASH_ONLY = {"[[", "((", "$[", "&>", "&>>", "function", "ansi_c_string"}

_GAP = re.compile(rb"(?:[ \t\n]|\\\n)*")
_PLAIN = re.compile(r"""(?:\\[^\n]|[^ \t\n\\'"`;&|<>()])+""")
_SINGLE_QUOTED = re.compile(r"'[^']*'|\$'(?:\\.|[^\\'])*'", re.DOTALL)
_CLOSED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^\\"])*"|\$\{\w+\}""", re.DOTALL)
_OPENER = re.compile(r"\\.|`|\$\$|\$[({\[]", re.DOTALL)
_BACKQUOTED = re.compile(r"`((?:\\.|[^\\`])*)`", re.DOTALL)
_DELIMITER = re.compile(rb"""'([^'\n]+)'|"([^"\\$`\n]+)"|\\([\w.-]+)|([\w.:@%+=,/!-]+)""")
_CHUNK = 256
_CLOSERS = {"$(": ")", "${": "}", "$[": "]"}


@dataclass(slots=True)
class Command:
    """A simple command. `functions` are the shell functions certain to be defined when it runs."""

    functions: frozenset[str]
    words: list[Word] = field(default_factory=list)
    redirects: list[tuple[str, str]] = field(default_factory=list)


@dataclass(slots=True)
class Script:
    """Everything found in a line, at any depth of nesting."""

    commands: list[Command] = field(default_factory=list)
    pipelines: list[list[Command]] = field(default_factory=list)
    assigned: list[str] = field(default_factory=list)
    values: list[str] = field(default_factory=list)
    """Text that goes into variables."""
    defined: set[str] = field(default_factory=set)
    defined_after: frozenset[str] = frozenset()
    """The functions that are certain to be defined afterwards."""


def parse_line(line: str, functions: frozenset[str], budget: Budget, bash: bool) -> Script:
    script = Script()
    script.defined_after = _Reader(line, script, functions, budget, bash).read()
    return script


def parse_text(text: str, functions: frozenset[str], budget: Budget) -> Script:
    """What runs if bash expands this text."""
    script = Script()
    _Reader("", script, functions, budget, True).scan(text)
    return script


@cache
def _language() -> Language:
    return Language(tree_sitter_bash.language())


def _parse(source: bytes, budget: Budget) -> Node:
    """tree-sitter's error recovery takes quadratic time, so the input ends at the deadline."""

    def read(at: int, _: object) -> bytes:
        return b"" if budget.is_late() else source[at : at + _CHUNK]

    budget.spend(len(source))
    root = Parser(_language()).parse(read).root_node
    budget.spend(0)
    return root


class _Reader:
    def __init__(
        self, line: str, script: Script, functions: frozenset[str], budget: Budget, bash: bool
    ) -> None:
        self._source = line.encode(errors="replace")
        self._script, self._functions, self._budget, self._bash = script, functions, budget, bash
        self._root = _parse(self._source, budget)

    def read(self) -> frozenset[str]:
        root = self._root
        if root.has_error:
            raise unreadable(self._slice(0, len(self._source)))
        self._gap(0, root.start_byte)
        self._gap(root.end_byte, len(self._source))
        return self._block(root)

    def scan(self, text: str) -> None:
        """Read the substitutions in text that bash expands and tree-sitter leaves whole."""
        text = re.sub(r"\\\n|(\\.)", r"\1", text)
        at = 0
        while found := _OPENER.search(text, at):
            at = found.end()
            if found[0] == "`":
                if not (quoted := _BACKQUOTED.match(text, found.start())):
                    raise unreadable(text[found.start() :])
                self._backquoted(quoted[1])
                at = quoted.end()
            elif found[0] in _CLOSERS:
                at = self._shortest_expansion(text, found.start(), _CLOSERS[found[0]])

    def _shortest_expansion(self, text: str, start: int, closer: str) -> int:
        end = start
        while end := text.find(closer, end) + 1:
            # Unclosed, "$((1)" would be taken for something else.
            candidate = text[start:end]
            if candidate.startswith("$((") and candidate.count("(") > candidate.count(")"):
                self._budget.spend(len(candidate))
                continue
            reader = self._reader(f'v="{candidate}"')
            if not reader._root.has_error:
                reader.read()
                return end
        raise unreadable(text[start:])

    def _reader(self, line: str) -> _Reader:
        return _Reader(line, self._script, self._functions, self._budget, self._bash)

    def _backquoted(self, inside: str) -> None:
        if '\\"' in inside:  # Its meaning depends on the quotes around.
            raise unreadable(inside)
        self._reader(re.sub(r"\\([$`\\])", r"\1", inside)).read()

    def _slice(self, start: int, end: int) -> str:
        return self._source[start:end].decode(errors="replace")

    def _text(self, node: Node) -> str:
        return self._slice(node.start_byte, node.end_byte)

    def _gap(self, start: int, end: int, one_line: bool = False) -> None:
        if start >= end:
            return
        gap = self._source[start:end]
        blank = gap.replace(b"\\\n", b"")
        glues = not blank and start > 0 and self._source[start - 1] not in b" \t\n;|&"
        if not _GAP.fullmatch(gap) or glues or (one_line and b"\n" in blank):
            raise unreadable(self._slice(max(0, start - 20), end + 20))

    def _children(self, node: Node, one_line: bool = False) -> list[Node]:
        at, children = node.start_byte, node.children
        for child in children:
            self._gap(at, child.start_byte, one_line)
            at = child.end_byte
            if not self._bash and child.type in _BASH_ONLY:
                raise unreadable(self._text(node))
            # A keyword is one only as a whole word: "[[a" is a command's name.
            if child.type in KEYWORDS and (child.type not in "{!}" or node.type in _KEYWORDED):
                around = (
                    self._source[child.start_byte - 1 : child.start_byte],
                    self._source[at : at + 1],
                )
                if any(side not in b" \t\n;&|()<>" for side in around):
                    raise unreadable(self._text(node))
        self._gap(at, node.end_byte, one_line)
        return children

    def _block(self, node: Node) -> frozenset[str]:
        """A function counts from its definition to the end of the block that holds it."""
        outer, children = self._functions, self._children(node)
        ahead = 0
        for index, child in enumerate(children):
            # Nothing runs between adjacent definitions, so those may call each other.
            ahead = max(ahead, index)
            names = set()
            while ahead < len(children) and not _runs(children, ahead):
                if name := children[ahead].child_by_field_name("name"):
                    names.add(self._text(name))
                ahead += 1
            if names:
                self._functions |= {name for name in names if re.fullmatch(r"[\w:.-]+", name)}
            self._walk(child)
        inner, self._functions = self._functions, outer
        return inner

    def _walk(self, node: Node, redirects: Sequence[Node] = ()) -> Command | None:
        """`redirects` are those that tree-sitter hung on a statement that ends with this one."""
        with self._budget.deeper():
            kind = node.type
            if kind in _SIMPLE:
                return self._command([*self._children(node, one_line=True), *redirects])
            if kind == "redirected_statement":
                children = self._children(node, one_line=True)
                if children[0].type in _REDIRECTS:
                    return self._command([*children, *redirects])
                return self._walk(children[0], [*children[1:], *redirects])
            if kind in _CHAINS:
                return self._chain(node, redirects)
            if kind in _REDIRECTS:
                redirects = [node]
            else:
                self._other(node)
            if redirects and (stray := self._command(redirects).words):
                raise unreadable(stray[0].text)
            return None

    def _chain(self, node: Node, redirects: Sequence[Node]) -> Command | None:
        links: list[Node] = []
        first = node
        while first.type == node.type:  # A long list is a deep tree.
            first, *rest = self._children(first)
            links += reversed(rest)
        found = [self._walk(link) for link in [first, *reversed(links[1:])]]
        found.append(self._walk(links[0], redirects))
        if node.type == "pipeline":
            self._script.pipelines.append([command for command in found if command])
        return found[-1]

    def _other(self, node: Node) -> None:
        kind = node.type
        opener = node.children[0].type if node.child_count else ""
        if opener == "[" and kind == "test_command":
            # To bash this is a command like any other, which "||" or a new line ends.
            self._reader("\\" + self._text(node)).read()
        elif opener in ("[[", "(("):
            self._expression(node)
        elif kind in _WORDS:
            self._script.values.append(self._part(node).text)
        elif kind in _BLOCKS:
            self._block(node)
        elif kind == "comment":
            if node.start_byte and self._source[node.start_byte - 1] not in b" \t\n;&|(":
                raise unreadable(self._text(node))
        elif kind == "c_style_for_statement":
            *head, body = self._children(node)
            for child in head:
                self._expression(child)
            self._walk(body)
        elif opener:
            if kind == "function_definition" and (name := node.child_by_field_name("name")):
                self._script.defined.add(self._text(name))
            for child in self._children(node):
                self._walk(child)
        elif kind == "variable_name":
            self._script.assigned.append(self._text(node))
        elif node.is_named:
            self._token(node)

    def _command(self, nodes: Sequence[Node]) -> Command:
        command = Command(self._functions)
        self._script.commands.append(command)
        arguments: list[Node] = []
        for node in nodes:
            if node.type in _REDIRECTS:
                arguments += self._redirect(node, command)
            elif node.type == "subshell" or (node.type == "variable_assignment" and not arguments):
                self._walk(node)
            else:
                arguments.append(node)
        command.words = self._words(arguments)
        return command

    def _words(self, nodes: Sequence[Node]) -> list[Word]:
        groups: list[list[Word]] = []
        end = -1
        for node in nodes:
            if node.start_byte != end:
                before = self._source[node.start_byte - 1 : node.start_byte]
                if before not in b" \t\n;&|()<>`":  # It goes on from an assignment or a target.
                    raise unreadable(self._slice(max(0, node.start_byte - 20), node.end_byte))
                groups.append([])
            groups[-1].append(self._part(node))
            end = node.end_byte
        return [words.joined(group) for group in groups]

    def _redirect(self, node: Node, command: Command) -> list[Node]:
        """Record a redirection, and return the arguments that tree-sitter wrongly took as part of
        it.
        """
        if node.type == "heredoc_redirect":
            return self._heredoc(node, command)
        children = self._children(node, one_line=True)
        sign, *rest = children[children[0].type == "file_descriptor" :]
        operator = self._slice(node.start_byte, sign.end_byte)
        if not re.fullmatch(r"\d*[<>&|-]+", operator):
            raise unreadable(self._text(node))
        length = 0 if operator.endswith("-") else 1
        while 0 < length < len(rest) and rest[length - 1].end_byte == rest[length].start_byte:
            length += 1
        target = "".join(self._part(part).text for part in rest[:length])
        command.redirects.append((operator, target))
        return rest[length:]

    def _heredoc(self, node: Node, command: Command) -> list[Node]:
        children = node.children
        index = [child.type for child in children].index("heredoc_start")
        start, last = children[index], children[-1]
        rest = [c for c in children[index + 1 :] if c.type not in ("heredoc_body", "heredoc_end")]
        delimiter = _DELIMITER.fullmatch(self._source, start.start_byte, start.end_byte)
        newline = self._source.find(b"\n", start.end_byte)
        if (
            not delimiter
            or self._source[start.end_byte : start.end_byte + 1] not in b" \t\n|&<>"
            or newline < (rest or [start])[-1].end_byte
        ):
            raise unreadable(self._text(node))
        for left, right in pairwise([start, *rest]):
            self._gap(left.end_byte, right.start_byte)
        self._gap((rest or [start])[-1].end_byte, newline)
        operator, name = children[index - 1].type, delimiter[delimiter.lastindex or 0]
        expands = delimiter[4] is not None
        body, end = _heredoc_body(self._source, newline + 1, name, operator == "<<-", expands)
        if end != last.end_byte:
            raise unreadable(self._text(node))
        if expands:
            self.scan(body.decode(errors="replace"))
        command.redirects.append((operator, name.decode(errors="replace")))
        arguments: list[Node] = []
        for child in rest:
            if child.type in _REDIRECTS:
                arguments += self._redirect(child, command)
            elif child in node.children_by_field_name("argument"):
                arguments.append(child)
            else:
                self._walk(child)
        return arguments

    def _part(self, node: Node) -> Word:
        kind, text = node.type, self._text(node)
        with self._budget.deeper():
            if kind in _EXPANSIONS or kind == "process_substitution":
                self._expansion(node)
                return Word(text, known=False, splits=kind in _EXPANSIONS)
            if kind == "string":
                return self._string(node)
            if kind in ("raw_string", "ansi_c_string"):
                if not _SINGLE_QUOTED.fullmatch(text):
                    raise unreadable(text)
                return Word(text[1:-1]) if kind == "raw_string" else words.c_quoted(text[2:-1])
            if kind == "array":
                items = [c for c in self._children(node)[1:-1] if c.type != "comment"]
                inside = " ".join(word.text for word in self._words(items))
                self._script.values.append(inside.replace("[", "_["))
                return Word(f"({inside})", known=False)
            if kind == "subscript":
                self._expression(node)
                return Word(text, known=False)
            if not node.child_count:
                return self._token(node)
            children = self._children(node)
            if any(left.end_byte != right.start_byte for left, right in pairwise(children)):
                raise unreadable(text)
            parts = [self._part(child) for child in children]
            if kind == "variable_assignment":
                self._script.assigned.append(parts[0].text.partition("[")[0])
            return Word(
                "".join(part.text for part in parts),
                all(part.known for part in parts),
                any(part.splits for part in parts) and kind != "variable_assignment",
                "".join(part.bare for part in parts),
            )

    def _token(self, node: Node) -> Word:
        text = self._text(node)
        if not _PLAIN.fullmatch(text) or re.search(r"(?<!\\)\$[{\[]", text):
            raise unreadable(text)
        return words.unquoted(text)

    def _string(self, node: Node) -> Word:
        parts: list[Word] = []
        at = node.start_byte + 1
        for child in [*node.named_children, None]:
            if child and child.type == "string_content":
                continue
            text = self._slice(at, child.start_byte if child else node.end_byte - 1)
            plain = re.sub(r"\\.", lambda m: "_" * (m[0] != "\\\n"), text, flags=re.DOTALL)
            if re.search(r'["`\\]|\$[({\[]', plain):
                raise unreadable(self._text(node))
            parts.append(words.double_quoted(text))
            if child:
                part = self._part(child)
                parts.append(part._replace(splits="@" in part.text and "$(" not in part.text))
                at = child.end_byte
        if self._source[node.start_byte] != ord('"'):
            raise unreadable(self._text(node))
        return words.joined(parts)._replace(bare="_")

    def _expansion(self, node: Node) -> None:
        text = self._text(node).lstrip()
        if text.startswith(("`", "$`")):
            if not (quoted := _BACKQUOTED.fullmatch(text.removeprefix("$"))):
                raise unreadable(text)
            self._backquoted(quoted[1])
        elif node.type == "simple_expansion":
            if not re.fullmatch(r"\$(\w+|[@*#?$!-])", text):
                raise unreadable(text)
        elif node.type in ("command_substitution", "process_substitution"):
            if text.startswith("$(("):  # Arithmetic to bash, in which quotes protect nothing.
                self.scan(text[3:])
            self._block(node)
        elif text.endswith("@P}"):  # Expands the value as a prompt, substitutions included.
            raise unknowable(text)
        elif re.match(r"\$\{[\s|]", text) or (not self._bash and text.startswith("$[")):
            raise unreadable(text)
        else:
            if assigns := re.match(r"\$\{(\w+)(\[.*\])?:?=", text):
                self._script.assigned.append(assigns[1])
            for child in self._children(node):
                self._expression(child, in_braces=node.type == "expansion")

    def _expression(self, node: Node, in_braces: bool = False) -> None:
        """Arithmetic, [[ ]] or the inside of ${ }, where even quoted text may be expanded."""
        kind = node.type
        with self._budget.deeper():
            if kind in _QUOTED:
                text = self._part(node).text
                if kind == "string":
                    self._script.values.append(text)
                else:
                    self.scan(text)
            elif kind in _EXPANSIONS or kind == "process_substitution":
                self._expansion(node)
            elif node.child_count:
                for child in self._children(node):
                    self._expression(child, in_braces)
            elif node.is_named or "`" in kind:
                text = self._text(node)
                ends = r"\}" if in_braces else r"\s\]\]|\n|;"
                if kind == "comment" or re.search(
                    rf"""['"]|[<>]\(|{ends}""", _CLOSED.sub("_", text)
                ):
                    raise unreadable(text)
                if not in_braces and re.match(rb"\s*=[^=~]", self._source[node.end_byte :][:16]):
                    self._script.assigned.append(text)
                self.scan(text)


def _runs(statements: Sequence[Node], index: int) -> bool:
    """Whether the node is anything but a separator, a comment, or a definition in the current
    shell.
    """
    if statements[index].type == "function_definition":
        return index + 1 < len(statements) and statements[index + 1].type == "&"
    return statements[index].type not in (";", "comment")


def _heredoc_body(
    source: bytes, start: int, name: bytes, strips: bool, joins: bool
) -> tuple[bytes, int]:
    """The body as bash reads it, and where its delimiter ends (-1 without one)."""
    line = re.compile(rb"(?:\\.|[^\n])*" if joins else rb"[^\n]*", re.DOTALL)
    at = start
    while at < len(source) and (found := line.match(source, at)):
        text = found[0].replace(b"\\\n", b"")
        if (text.lstrip(b"\t") if strips else text) == name:
            return source[start:at], found.end()
        at = found.end() + 1
    return b"", -1
