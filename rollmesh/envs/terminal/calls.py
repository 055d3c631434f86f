"""The tools, and how a reply calls them: in the model's own form, or as fenced commands."""

import copy
import json
import re
from dataclasses import replace
from functools import cache
from typing import Annotated, Any

from pydantic import Field, ValidationError

from rollmesh.config.explain import explain, nearest
from rollmesh.config.schema import Positive, Section
from rollmesh.replies.calls import ToolCall
from rollmesh.replies.reader import reader_of
from rollmesh.types import Observation

MAX_CALLS = 16
Id = Annotated[str, Field(max_length=100, description="The shell's name. A new name opens a new shell.")]


class Exec(Section):
    """Run a command in a shell, which keeps its folder and variables. One that outlasts its timeout goes on running."""

    id: Id = "main"
    command: str
    block: Annotated[bool, Field(description="False leaves it running in the background at once.")] = True
    timeout: Annotated[Positive | None, Field(description="Seconds to wait for it.")] = None


class View(Section):
    """Show what a shell has printed since you last saw it."""

    id: Id = "main"


class Type(Section):
    """Send a line of input to the command that is running in a shell."""

    id: Id = "main"
    command: Annotated[str, Field(description="The line, without its newline.")]


class Kill(Section):
    """End the command that is running in a shell."""

    id: Id = "main"


class Write(Section):
    """Write a file, and make its folders."""

    content: str
    file_path: Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class Fenced(Section):
    command: str


Call = Exec | View | Type | Kill | Write | Fenced
TOOLS: dict[str, type[Call]] = {
    "shell_exec": Exec,
    "shell_view": View,
    "shell_write_to_process": Type,
    "shell_kill_process": Kill,
    "shell_write_content_to_file": Write,
}
_FENCE = re.compile(r"^[ \t]*(`{3,})[ \t]*([^\s`]*)[^\n`]*\n(.*?)(^[ \t]*\1[ \t]*\r?$|\Z)", re.DOTALL | re.MULTILINE)


@cache
def _schemas() -> list[dict[str, Any]]:
    def parameter(full: dict[str, Any]) -> dict[str, Any]:
        return {
            key: value for key, value in (full | full.get("anyOf", [{}])[0]).items() if key in ("type", "description")
        }

    found = []
    for name, tool in TOOLS.items():
        full = tool.model_json_schema()
        properties = {key: parameter(value) for key, value in full["properties"].items()}
        parameters = {"type": "object", "properties": properties, "required": full.get("required", [])}
        function = {"name": name, "description": tool.__doc__, "parameters": parameters}
        found.append({"type": "function", "function": function})
    return found


def schemas() -> list[dict[str, Any]]:
    return copy.deepcopy(_schemas())


def system_prompt(commands: str) -> str:
    """It names the tools too, because many chat templates leave their schemas out."""
    if commands == "fenced":
        how = "Put each command in a block:\n```bash\nls -l\n```\nThe shell keeps its folder and variables."
    else:
        names = ", ".join(f"{name}({', '.join(tool.model_fields)})" for name, tool in TOOLS.items())
        example = ToolCall.of("shell_exec", {"id": "main", "command": "ls -l"}).spelled()
        how = f"Your tools are {names}. Unless you are shown another form, call them like this:\n{example}"
    return f"You carry out a task in a Linux container. {how}\nWhen the task is done, say so and run nothing more."


def parse(reply: str, commands: str) -> list[Call | str]:
    """The reply's calls in order, with a complaint in place of each that cannot be run. Thoughts run nothing."""
    reading = reader_of(reply).read(reply, None if commands == "fenced" else _schemas())
    if reading.unfinished:
        return ["The reply ended inside its thoughts."]
    calls = [attempt if isinstance(attempt, str) else _call(attempt) for attempt in reading.attempts]
    if not calls and commands != "tools":
        calls = _fenced(reading.content, unlabelled=commands == "fenced")
    return calls if len(calls) <= MAX_CALLS else [*calls[:MAX_CALLS], f"Only the first {MAX_CALLS} calls were run."]


def shown(reply: str, commands: str, answers: list[str]) -> Observation:
    """The answers to a reply's commands, as tools' results where it called tools."""
    reader = reader_of(reply)
    if commands == "fenced" or not reader.read(reply, ()).attempts:
        return Observation("\n".join(answers))
    plain = [re.sub(r"<(/?tool_response>)", r"&lt;\1", answer) for answer in answers]
    if not reader.form:  # what Qwen's templates make of tools' results, in a form that every other template takes too
        return Observation("\n".join(f"<tool_response>\n{answer}\n</tool_response>" for answer in plain))
    *earlier, last = (Observation(answer, role="tool") for answer in plain)
    return replace(last, earlier=tuple(earlier))


def _fenced(reply: str, unlabelled: bool) -> list[Call | str]:
    labels = {"bash", "sh", "shell", *[""] * unlabelled}
    return [
        Fenced(command=_clean(block[3].replace("\r\n", "\n")))
        if block[4]
        else "The block is not closed, and was not run."
        for block in _FENCE.finditer(reply)
        if block[2].lower() in labels
    ]


def _call(call: ToolCall) -> Call | str:
    name = call.name
    if name not in TOOLS:
        return f"There is no tool {name[:60]!r}{nearest(name[:60], TOOLS)}"
    try:
        return TOOLS[name].model_validate(json.loads(call.arguments))
    except ValidationError as error:
        return f"{name}: {explain(error, TOOLS[name])[:300]}"


def _clean(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can spell half of a character
