"""The tools, and how a reply calls them: in Qwen's format, or as fenced commands."""

import json
import re
from typing import Annotated, Any

from pydantic import Field, ValidationError

from rollmesh.config.explain import explain, nearest
from rollmesh.config.schema import Positive, Section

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
_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


def schemas() -> list[dict[str, Any]]:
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


def system_prompt(commands: str) -> str:
    """It names the tools too, because many chat templates leave their schemas out."""
    if commands == "fenced":
        how = "Put each command in a block:\n```bash\nls -l\n```\nThe shell keeps its folder and variables."
    else:
        names = ", ".join(f"{name}({', '.join(tool.model_fields)})" for name, tool in TOOLS.items())
        example = json.dumps({"name": "shell_exec", "arguments": {"id": "main", "command": "ls -l"}})
        how = f"Your tools are {names}. Call them like this:\n{_OPEN}\n{example}\n{_CLOSE}"
    return f"You carry out a task in a Linux container. {how}\nWhen the task is done, say so and run nothing more."


def parse(reply: str, commands: str) -> list[Call | str]:
    """The reply's calls in order, with a complaint in place of each that cannot be run. Thoughts run nothing."""
    thought, closed, rest = reply.partition("</think>")
    thinking = reply.lstrip().startswith("<think>")
    if thinking and not closed:
        return ["The reply ended inside its thoughts."]
    if closed and (thinking or not (_OPEN in thought or "```" in thought)):  # a template may open them itself
        reply = rest
    if commands != "fenced" and _OPEN in reply:
        calls = _tool_calls(reply)
    else:
        calls = [] if commands == "tools" else _fenced(reply, unlabelled=commands == "fenced")
    return calls if len(calls) <= MAX_CALLS else [*calls[:MAX_CALLS], f"Only the first {MAX_CALLS} calls were run."]


def _fenced(reply: str, unlabelled: bool) -> list[Call | str]:
    labels = {"bash", "sh", "shell", *[""] * unlabelled}
    return [
        Fenced(command=_clean(block[3].replace("\r\n", "\n")))
        if block[4]
        else "The block is not closed, and was not run."
        for block in _FENCE.finditer(reply)
        if block[2].lower() in labels
    ]


def _tool_calls(reply: str) -> list[Call | str]:
    calls: list[Call | str] = []
    while _OPEN in reply and len(calls) <= MAX_CALLS:
        reply = reply.partition(_OPEN)[2].lstrip()
        try:
            # Its end is where its JSON ends, since a file's content may spell the closing tag.
            value, end = json.JSONDecoder(strict=False).raw_decode(reply)
            reply = reply[end:]
            calls.append(_call(value))
        except (ValueError, RecursionError) as error:
            calls.append(f"The call is not valid JSON: {getattr(error, 'msg', 'it is too large')}.")
    return calls


def _call(value: Any) -> Call | str:
    if not (isinstance(value, dict) and isinstance(name := value.get("name"), str)):
        return 'A call is an object with "name" and "arguments".'
    if name not in TOOLS:
        return f"There is no tool {name[:60]!r}{nearest(name[:60], TOOLS)}"
    arguments = value.get("arguments", {})
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if isinstance(arguments, dict):
        arguments = {
            _clean(key): _clean(argument) if isinstance(argument, str) else argument
            for key, argument in arguments.items()
        }
    try:
        return TOOLS[name].model_validate(arguments)
    except ValidationError as error:
        return f"{name}: {explain(error, TOOLS[name])[:300]}"


def _clean(text: str) -> str:
    return text.encode(errors="replace").decode()  # JSON can spell half of a character
