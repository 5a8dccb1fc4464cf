"""The MCP tools, and the SDK server that offers them.

A tool class's docstring is the description that the model reads, and its fields are the schema.
"""

import asyncio
import contextlib
import inspect
from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ringfence import __version__
from ringfence.aio import AsyncSandbox
from ringfence.errors import Denied, PolicyError, RingfenceError, SandboxError
from ringfence.policy import Policy, format_size
from ringfence.policy.kinds import quote, suggest
from ringfence.safefs.tree import Vanished
from ringfence.sandbox import internal
from ringfence.sandbox.files.review import is_overlay
from ringfence.sandbox.job_specs import LANGUAGES
from ringfence.server.mcp import replies
from ringfence.server.mcp.calls import Call
from ringfence.server.mcp.client import Client
from ringfence.server.mcp.replies import Reply
from ringfence.server.mcp.settings import Settings
from ringfence.workspace import patch, report
from ringfence.workspace.transaction import Proposal

MAX_FILE = 16 << 20
_MOST_OUTPUT = 1 << 20  # bytes that are held of a run whose policy has no limit
_MOST_ENTRIES = 200
_SHOWN_FOR_APPROVAL = 40_000  # characters of the list of changes, and as many of the patch

_PATH = "A path in the sandbox: absolute, or relative to the working folder (not the shell's)."


class Tool(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: ClassVar[str]
    title: ClassVar[str]
    read_only: ClassVar[bool] = False
    idempotent: ClassVar[bool] = False
    runs_code: ClassVar[bool] = False

    @abstractmethod
    async def use(self, client: Client, call: Call) -> Reply: ...

    @classmethod
    def describe(cls, policy: Policy, ask: bool) -> types.Tool:
        schema = cls.model_json_schema()
        for part in (schema, *schema["properties"].values()):
            part.pop("title", None)
        del schema["description"]
        networked = bool(policy.allow_hosts or policy.host_network or ask)
        return types.Tool(
            name=cls.name,
            title=cls.title,
            description=" ".join(inspect.cleandoc(cls.__doc__ or "").split()),
            input_schema=schema,
            annotations=types.ToolAnnotations(
                read_only_hint=cls.read_only,
                destructive_hint=not cls.read_only,
                idempotent_hint=cls.read_only or cls.idempotent,
                open_world_hint=cls.runs_code and networked,
            ),
        )


class RunCell(Tool):
    """Run code in a persistent interpreter in the sandbox, like a notebook cell. Variables and
    imports last between calls. Returns what was printed, the last expression's value, any
    traceback, and matplotlib figures or other displayed pictures as images."""

    name, title, runs_code = "run_cell", "Run code", True

    code: str = Field(description="The code to run.")
    language: str = Field(
        "python",
        description="Each has its own state; bash is the `shell` tool's shell.",
        json_schema_extra={"enum": list(LANGUAGES)},
    )

    async def use(self, client: Client, call: Call) -> Reply:
        return await _run(client, call, self.code, self.language)


class Shell(Tool):
    """Run a command in the sandbox's persistent bash shell. The folder, variables and functions
    last between calls. Returns stdout and stderr together, and the status unless it is 0. Nothing
    can be typed in, so avoid interactive programs. Start a server or a long job with `&`, and send
    its output to a file."""

    name, title, runs_code = "shell", "Run a shell command", True

    command: str = Field(description="One or more lines of bash.")

    async def use(self, client: Client, call: Call) -> Reply:
        return await _run(client, call, self.command, "bash")


async def _run(client: Client, call: Call, code: str, language: str) -> Reply:
    box = await client.sandbox(call)
    policy = box.policy
    limits: dict[str, Any] = {}
    if policy.output is None or "overflow" not in policy.named:
        limits = {"output": policy.output or _MOST_OUTPUT, "overflow": "truncate"}
    client.runs[call] = code
    try:
        return replies.of_run(await box.run_cell(code, language=language, **limits))
    finally:
        del client.runs[call]


class ReadFile(Tool):
    """Read a file in the sandbox: UTF-8 text, or a PNG, JPEG, GIF or WebP picture, which comes
    back as an image. Long text is cut in the middle; use `offset` and `limit` to read it in
    parts."""

    name, title, read_only = "read_file", "Read a file", True

    path: str = Field(description=_PATH)
    offset: int = Field(1, ge=1, description="The first line to read, counted from 1.")
    limit: int | None = Field(None, ge=1, description="How many lines to read; all by default.")

    async def use(self, client: Client, call: Call) -> Reply:
        data = await _read(await client.sandbox(call), self.path)
        if replies.picture_type(data):
            return Reply(pictures=[data])
        if b"\0" in data:
            raise PolicyError(f"{self.path!r} is binary; inspect it with `shell` or `run_cell`")
        # Masked whole, or a key that spans lines could be read a part at a time.
        lines = client.mask(data.decode(errors="replace")).split("\n")
        count = len(lines) - (not lines[-1])
        if self.offset > max(count, 1):
            raise PolicyError(f"offset: {self.path!r} has only {count} lines")
        end = self.offset - 1 + (self.limit or len(lines))
        text = "\n".join(lines[self.offset - 1 : end])
        whole = self.offset == 1 and end >= count and len(text) <= client.settings.reply_size
        note = f"Lines {self.offset} to {min(end, count)} of {count}; see `offset` and `limit`."
        return Reply(text, [] if whole else [note])


async def _read(box: AsyncSandbox, path: str) -> bytes:
    if (data := await internal.read_within(box, path, MAX_FILE)) is None:
        raise PolicyError(f"{path!r} is over {format_size(MAX_FILE)}; use `shell` or `run_cell`")
    return data


class WriteFile(Tool):
    """Create or replace a text file in the sandbox, with any missing folders. To change a part of
    an existing file, use `edit_file`."""

    name, title, idempotent = "write_file", "Write a file", True

    path: str = Field(description=_PATH)
    content: str = Field(description="The file's whole content.")

    async def use(self, client: Client, call: Call) -> Reply:
        box = await client.sandbox(call)
        async with client.editing:
            await box.files.write(self.path, data := self.content.encode())
        return Reply(f"Wrote {len(data):,} bytes to {self.path}.")


class EditFile(Tool):
    """Replace exact text in a file in the sandbox. `old_text` must occur exactly once, unless
    `replace_all` is set; if it doesn't, nothing is changed."""

    name, title = "edit_file", "Edit a file"

    path: str = Field(description=_PATH)
    old_text: str = Field(min_length=1, description="The text to replace, with its white space.")
    new_text: str = Field(description="The text to put in its place.")
    replace_all: bool = Field(False, description="Replace every occurrence.")

    async def use(self, client: Client, call: Call) -> Reply:
        box, old, new = await client.sandbox(call), self.old_text.encode(), self.new_text.encode()
        async with client.editing:
            data = await _read(box, self.path)
            if old not in data and b"\r" not in old + new:  # Models drop the CR of a CRLF.
                old, new = old.replace(b"\n", b"\r\n"), new.replace(b"\n", b"\r\n")
            if not (count := data.count(old)):
                raise PolicyError(f"old_text is not in {self.path!r}; read it, and copy exactly")
            if count > 1 and not self.replace_all:
                raise PolicyError(
                    f"old_text occurs {count} times in {self.path!r}; "
                    "include more of what surrounds it, or set replace_all"
                )
            if len(data) + count * (len(new) - len(old)) > MAX_FILE:
                raise PolicyError(f"the file would pass {format_size(MAX_FILE)}; use `run_cell`")
            await box.files.write(self.path, data.replace(old, new))
        return Reply(f"Replaced {count} occurrence{'s' * (count > 1)} in {self.path}.")


class ListFiles(Tool):
    """List one folder in the sandbox, with each file's size. A folder's name ends in `/`, and a
    link's in `@`. To search a whole tree, use `find` or `grep` in `shell`."""

    name, title, read_only = "list_files", "List files", True

    path: str = Field(".", description=_PATH)

    async def use(self, client: Client, call: Call) -> Reply:
        files = (await client.sandbox(call)).files
        names = await files.list(self.path)
        lines = list(map(replies.visible, names))
        for number, name in enumerate(names[:_MOST_ENTRIES]):
            with contextlib.suppress(OSError):  # The file was removed meanwhile, or is hidden.
                info = await files.stat(f"{self.path}/{name}")
                plain = "/" if info.is_dir else f"\t{format_size(info.size)}"
                lines[number] += "@" if info.is_symlink else plain
        note = f"{len(names):,} entries; only the first {_MOST_ENTRIES} have a kind and a size."
        return Reply(
            "\n".join(lines) or "The folder is empty.", [note] * (len(names) > _MOST_ENTRIES)
        )


class ShowChanges(Tool):
    """Show what has been added, modified or deleted in the working folder and is not yet
    committed: git branches that moved, a list of paths, then a patch. New files that the user's
    git ignores get one line a folder."""

    name, title, read_only = "show_changes", "Show changes", True

    async def use(self, client: Client, call: Call) -> Reply:
        box = await client.sandbox(call)
        reply = await internal.with_transaction(box, lambda changed: changed.inspect(_review))
        return reply or Reply("No changes.")


def _review(sides: report.Sides) -> Reply | None:
    found = report.describe(sides)
    if not found.changes and not found.left_out:
        return None
    reply = Reply(replies.listing(found))
    reply.notes += (f"Held back: {reason}." for reason in found.holds(found.changes))
    if found.nameable(found.changes):
        reply.notes.append("`commit` takes a protected path only if `paths` names it.")
    try:
        reply.text += f"\n{patch.render(report.shown(sides, found), sides.host, sides.read_new)}"
    except Vanished:
        raise  # The transaction scans again and retries.
    except SandboxError as error:
        reply.notes.append(str(error))
    return reply


class Commit(Tool):
    """Ask the user to apply the sandbox's changes to their real folder. They see the changes, and
    exactly those are applied, only if they approve. Nothing is applied if they have edited one of
    those files meanwhile. This makes no git commit."""

    name, title = "commit", "Apply changes, with approval"

    paths: list[str] | None = Field(
        None,
        min_length=1,
        max_length=1000,
        description="Only the changes at and beneath these; by default, all but protected ones.",
    )

    async def use(self, client: Client, call: Call) -> Reply:
        if not is_overlay(client.settings.policy):
            raise PolicyError("there is nothing to commit: the workspace is not an overlay")
        if not (client.settings.ask and call.can_ask):
            why = "this client can't ask the user" if client.settings.ask else "asking is off"
            raise PolicyError(
                f"a commit needs approval, and {why}. The changes are kept: tell the user to run "
                "`ringfence diff`, then `ringfence commit`, in the folder"
            )
        box = await client.sandbox(call)
        proposal = await internal.with_transaction(
            box, lambda changed: changed.propose(self.paths, box.cwd)
        )
        if proposal is None:
            return Reply("Nothing to commit. A protected path is taken only if `paths` names it.")
        yes = await call.ask(*_question(client, proposal))
        internal.record_commit_approval(box, len(proposal.changes), proposal.digest, approved=yes)
        if not yes:
            return Reply("The user did not approve, so nothing was committed.", failed=True)
        # A cancelled call must not leave it applied and unrecorded.
        applied = await asyncio.shield(internal.commit_approved(box, self.paths, proposal.digest))
        return Reply(f"Committed:\n{replies.listing(proposal.report, applied)}")


def _question(client: Client, proposal: Proposal) -> tuple[str, str]:
    """The approval question, and the untrusted listing and patch that are quoted with it."""
    count = len(proposal.changes)
    parts = [client.mask(part) for part in (replies.listing(proposal.report), proposal.patch)]
    question = f"Apply {count} change{'s' * (count > 1)} from the sandbox to your folder?"
    if unseen := [c for c in proposal.changes if patch.is_unpatchable(c.path)]:
        if any(change.protected for change in unseen):
            raise PolicyError(
                "a patch can't show git's hooks and settings, so they are not put to the user "
                "here; they can apply one with `ringfence commit PATH`"
            )
        question += " Those in .git are listed, and not in the patch."
    if lost := sum(ref.kind != "added" for ref in proposal.report.refs):
        question += f" It moves or removes {lost} of git's branches and other refs, as listed."
    if proposal.report.ignored:
        question += " New files that your git ignores are applied too, and are not in the patch."
    if any(change.protected for change in proposal.changes):
        question += " Your machine may later execute or follow those marked [protected]."
    if any(len(part) > _SHOWN_FOR_APPROVAL for part in parts):
        question += " Not all of it fits here: `ringfence diff` in the folder shows the rest."
    shown = "\n".join(replies.cut(part, _SHOWN_FOR_APPROVAL) for part in parts)
    return question, f"in {client.settings.policy.workspace}\n{shown}"


class Reset(Tool):
    """Start again in a new sandbox. This ends every process, and drops all variables and all
    uncommitted changes for good."""

    name, title, idempotent = "reset", "Reset the sandbox", True

    async def use(self, client: Client, call: Call) -> Reply:
        await client.reset()
        return Reply("The sandbox was reset.")


TOOLS: dict[str, type[Tool]] = {
    tool.name: tool
    for tool in (
        RunCell,
        Shell,
        ReadFile,
        WriteFile,
        EditFile,
        ListFiles,
        ShowChanges,
        Commit,
        Reset,
    )
}


async def perform(client: Client, call: Call) -> types.CallToolResult:
    """Run a tool call. A failure is returned as a result, so that the model can act on it."""
    tool = TOOLS[call.name]
    try:
        reply = await tool.model_validate(call.arguments).use(client, call)
    except ValidationError as error:
        problems = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        takes = ", ".join(tool.model_fields) or "no arguments"
        reply = Reply("\n".join(problems), [f"{call.name} takes {takes}."], failed=True)
    except Denied as error:
        reply = replies.refusal(str(error))
    except OSError as error:
        reply = replies.of_file_error(error)
    except (RingfenceError, ValueError) as error:
        reply = Reply(str(error), failed=True)
    finally:
        if not tool.read_only:
            client.note_changes()
    reply.text = client.mask(reply.text)
    reply.notes[:0], client.notices = client.notices, []
    return reply.render(client.settings.reply_size, client.settings.picture_size)


def make_server(
    settings: Settings, client_of: Callable[[ServerRequestContext[Any]], Client]
) -> Server[Any]:
    """The SDK's server. The transport supplies `client_of`, which tells whose a request is."""
    described = [tool.describe(settings.policy, settings.ask) for tool in TOOLS.values()]

    async def list_tools(context: object, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=described)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult | types.InputRequiredResult:
        if params.name not in TOOLS:
            message = f"unknown tool {quote(params.name)}; {suggest(params.name, TOOLS)}"
            raise MCPError(types.INVALID_PARAMS, message)
        client = client_of(context)
        if params.request_state is None:
            call = client.begin(context, params, partial(perform, client))
        else:
            call = client.resume(params)
        return await call.serve_request(context)

    return Server(
        "ringfence",
        version=__version__,
        instructions=settings.instructions(),
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
