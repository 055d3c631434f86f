"""Writes the pages of docs/reference/generated/ from the source: `python docs/generate.py`."""

import ast
import inspect
import itertools
import json
import re
import typing
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum
from pathlib import Path
from typing import Any

import typer
import yaml
from pydantic import BaseModel

from rollmesh.config.compat import table, unsupported
from rollmesh.config.compat.grl import AgentConfig
from rollmesh.config.compat.rule import Line
from rollmesh.config.schema import Config, EvalEntry, Task
from rollmesh.driver.diagnoses import _REMEDIES
from rollmesh.envs import dataset, maze, reasoning_gym, textarena
from rollmesh.envs.agentgym import settings as agentgym
from rollmesh.envs.gymnasium import env as gymnasium
from rollmesh.envs.incident import settings as incident
from rollmesh.envs.miniwob import env as miniwob
from rollmesh.envs.openenv import env as openenv
from rollmesh.envs.terminal import settings as terminal
from rollmesh.envs.text import bird, blocksworld, gsm8k, sokoban, tetris, webshop
from rollmesh.envs.waa import settings as waa
from rollmesh.errors import InputError
from rollmesh.jobs.cli import app

DOCS = Path(__file__).parent
FOLDER = DOCS / "reference" / "generated"
DEFAULTS = DOCS.parent / "configs" / "defaults.yaml"

ENVIRONMENTS: dict[str, tuple[type[BaseModel], str]] = {
    "dataset": (dataset.Settings, "guides/rewards.md"),
    "maze": (maze.Settings, "start/first-run.md"),
    "sokoban": (sokoban.SokobanSettings, "guides/text-tasks.md"),
    "tetris": (tetris.TetrisSettings, "guides/text-tasks.md"),
    "blocksworld": (blocksworld.BlocksworldSettings, "guides/text-tasks.md"),
    "gsm8k": (gsm8k.Settings, "guides/text-tasks.md"),
    "bird": (bird.Settings, "guides/text-tasks.md"),
    "webshop": (webshop.Settings, "guides/text-tasks.md"),
    "terminal": (terminal.Settings, "guides/terminal.md"),
    "incident": (incident.Settings, "guides/incidents.md"),
    "incident_commander": (incident.CommanderSettings, "guides/incidents.md"),
    "waa": (waa.Settings, "guides/desktop.md"),
    "agentgym": (agentgym.Settings, "guides/env-servers.md"),
    "openenv": (openenv.Settings, "guides/env-servers.md"),
    "gymnasium": (gymnasium.Settings, "guides/env-packages.md"),
    "miniwob": (miniwob.Settings, "guides/env-packages.md"),
    "reasoning_gym": (reasoning_gym.Settings, "guides/env-packages.md"),
    "textarena": (textarena.Settings, "guides/env-packages.md"),
}
"""Each built-in environment's settings, and the page that explains it."""

_TYPES = {"string": "text", "boolean": "true or false", "object": "mapping"}
# Pydantic keeps its own spelling of a bound that follows a validator.
_LOWER = {"exclusiveMinimum": ">", "gt": ">", "minimum": "≥", "ge": "≥"}
_UPPER = {"exclusiveMaximum": "<", "lt": "<", "maximum": "≤", "le": "≤"}
_KEY_COLUMNS = "Key", "Type", "Default", "Meaning"

Row = Sequence[str]


class Undescribed(Exception):
    """A key has no description in the source."""


def pages() -> dict[str, str]:
    """Each page's text, by the name of its file."""
    return {
        "config.md": _page("Config keys", "`configs/defaults.yaml` and `rollmesh/config/schema.py`", _config()),
        "environments.md": _page("Environment settings", "each environment's settings class", _environments()),
        "commands.md": _page("Commands", "`jobs/cli/`", _commands(typer.main.get_command(app), "rollmesh")),
        "diagnoses.md": _page("Diagnoses", "`rollmesh/driver/diagnoses.py`", _diagnoses()),
        "verl-keys.md": _page("verl's keys", "`rollmesh/config/compat/table.py`", _verl_keys()),
    }


def _page(title: str, source: str, parts: Iterable[str]) -> str:
    notice = f"This page is generated from {source} by `python docs/generate.py`. Edit the source, and not this page."
    return "\n\n".join([f"# {title}", notice, *parts]) + "\n"


def _table(columns: Row, rows: Iterable[Row]) -> str:
    lines = [columns, ["---"] * len(columns), *([_cell(text) for text in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(text: str) -> str:
    """Outside code spans, `<tasks>` would be taken for HTML and `*` for emphasis."""
    parts = re.split(r"(`[^`]*`)", " ".join(text.split()))
    parts[::2] = [part.replace("<", "&lt;").replace("*", r"\*").replace("|", r"\|") for part in parts[::2]]
    # Within a code span, GitHub and MkDocs disagree on how a bar is escaped.
    parts[1::2] = [f"<code>{part[1:-1].replace('|', '&#124;')}</code>" if "|" in part else part for part in parts[1::2]]
    return "".join(parts)


def _config() -> Iterator[str]:
    yield "[Configuration](../configuration.md) explains how files and `key=value` arguments are merged."
    text = DEFAULTS.read_text()
    defaults, comments = yaml.safe_load(text), comments_of(text)
    for name, field in Config.model_fields.items():
        yield f"## {name}"
        if name == "tasks":
            yield "A mapping of names to tasks, or the path of a YAML file that holds one. Each task takes these keys."
            yield _table(_KEY_COLUMNS, rows_of(Task, "tasks.NAME."))
            continue
        yield _table(_KEY_COLUMNS, section_rows(_nested(field.annotation), name, defaults[name], comments))
        if name == "data":
            yield "An entry of either list takes these keys."
            yield _table(_KEY_COLUMNS, rows_of(EvalEntry))


def comments_of(text: str) -> dict[str, str]:
    """The comment beside each dotted key of a YAML file, with the indented comment lines that continue it."""
    comments: dict[str, str] = {}
    path: list[str] = []
    for line in text.splitlines():
        setting, _, comment = line.partition(" # ")
        if found := re.match(r"( *)(\w+):", setting):
            path[len(found[1]) // 2 :] = [found[2]]
            comments[".".join(path)] = comment
        elif comment and path:
            comments[".".join(path)] += f". {comment}"
    return comments


def section_rows(model: Any, section: str, defaults: dict[str, Any], comments: dict[str, str]) -> Iterator[Row]:
    """The keys whose defaults and descriptions stand in defaults.yaml."""
    for name, field in model.model_fields.items():
        key = f"{section}.{name}"
        if not comments.get(key):
            raise Undescribed(f"{key} needs a comment in configs/defaults.yaml")
        if isinstance(defaults[name], dict) and (inner := _nested(field.annotation)):
            yield f"`{key}`", "mapping", "", comments[key]
            yield from section_rows(inner, key, defaults[name], comments)
        else:
            yield f"`{key}`", _type(model, name), _value(defaults[name]), comments[key]


def rows_of(model: type[BaseModel], prefix: str = "", required: str = "required") -> Iterator[Row]:
    """The keys whose defaults and descriptions stand in the class. `required` stands for a default that is missing."""
    described = _docstrings(model)
    for name, field in model.model_fields.items():
        inner = _nested(field.annotation)
        if name in described:
            default = required if field.is_required() else _value(field.get_default(call_default_factory=True))
            yield f"`{prefix}{name}`", _type(model, name), default, described[name]
        elif not inner:
            raise Undescribed(f"{model.__module__}.{model.__name__}.{name} needs a docstring beneath it")
        if inner:
            listed = "[]" if typing.get_origin(field.annotation) is list else ""
            yield from rows_of(inner, f"{prefix}{name}{listed}.", f"required within `{name}`")


def _docstrings(model: type[BaseModel]) -> dict[str, str]:
    found = {}
    for owner in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(owner)).body
        for first, second in itertools.pairwise(definition.body):
            match first, second:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                    found[name] = text
    return found


def _nested(annotation: Any) -> type[BaseModel] | None:
    for candidate in (annotation, *typing.get_args(annotation)):
        if inspect.isclass(candidate) and issubclass(candidate, BaseModel):
            return candidate
    return None


def _type(model: type[BaseModel], name: str) -> str:
    return _in_words(model.model_json_schema()["properties"][name])


def _in_words(schema: dict[str, Any]) -> str:
    if "anyOf" in schema:
        return " or ".join(map(_in_words, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return ", ".join(f"`{choice}`" for choice in schema.get("enum") or [schema["const"]])
    if "prefixItems" in schema:
        return f"[{', '.join(map(_in_words, schema['prefixItems']))}]"
    if "items" in schema:
        return f"list of {_in_words(schema['items'])}"
    kind = schema.get("type", "object")
    bounds = []
    for signs, tightest in (_LOWER, max), (_UPPER, min):
        if keys := [key for key in signs if abs(schema.get(key, 2**64)) < 2**64]:
            key = tightest(keys, key=schema.__getitem__)  # of equal ones the first, which is exclusive
            bounds.append(f"{signs[key]} {schema[key]}")
    return f"{_TYPES.get(kind, kind)} {' and '.join(bounds)}".strip()


def _value(value: Any) -> str:
    value = value.value if isinstance(value, Enum) else value
    return f"`{value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)}`"


def _environments() -> Iterator[str]:
    yield "These keys go under a task's `config`. The task's own keys are among the [config keys](config.md#tasks)."
    for name, (settings, guide) in ENVIRONMENTS.items():
        yield f"## {name}"
        yield f"See [the guide](../../{guide})."
        yield _table(_KEY_COLUMNS, rows_of(settings))
    yield "## agent_config"
    yield "The settings of [the agent layer](../../guides/text-tasks.md). An environment may bring other defaults."
    yield _table(_KEY_COLUMNS, rows_of(AgentConfig))


def _commands(group: Any, prefix: str) -> Iterator[str]:
    for name, command in group.commands.items():
        yield f"## {prefix} {name}"
        yield inspect.cleandoc(command.help)
        if command.params:
            yield _table(("Argument", "Default", "Meaning"), map(_option, command.params))
        if hasattr(command, "commands"):
            yield from _commands(command, f"{prefix} {name}")


def _option(option: Any) -> Row:
    flag = option.opts[0] if option.param_type_name == "option" else ""
    spelled = f"{flag} {option.metavar or ('' if flag else option.name.upper())}".strip()
    meaning = option.help or ""
    if isinstance(option.default, Enum):
        meaning += f" One of {', '.join(map(_value, type(option.default)))}."
    unset = option.default is None or option.default is False or option.default == ""
    return f"`{spelled}`", "" if unset else _value(option.default), meaning


def _diagnoses() -> Iterator[str]:
    yield "[Watch a run](../../guides/monitoring.md#diagnoses) says when a run reports one."
    yield _table(("Diagnosis", "Remedy"), ((f"`{name}`", remedy) for name, remedy in _REMEDIES.items()))


class _AnyValue:
    def __repr__(self) -> str:
        return "VALUE"


def _verl_keys() -> Iterator[str]:
    """Rules are functions, so each is tried on a value that it cannot know, and sorted by what it does."""
    renamed, dependent = [], []
    idle: dict[str, list[str]] = {}
    refused: dict[str, list[str]] = {}
    for key, rule in sorted(table.TABLE.items()):
        value = _AnyValue()
        try:
            effect = rule.apply(value, Line([], training=True) if key in unsupported.RULES else None)
        except InputError as error:
            (refused.setdefault(str(error), []) if key in unsupported.RULES else dependent).append(key)
            continue
        except (AttributeError, KeyError, TypeError):  # it reads the value, or the other keys of the line
            effect = None
        if isinstance(effect, dict) and list(effect.values()) == [value]:
            renamed.append((f"`{key}`", _listed(effect)))
        elif isinstance(effect, str) and rule.takes is Any:
            idle.setdefault(effect, []).append(key)
        else:
            dependent.append(key)
    yield "[Coming from verl](../verl.md) explains these keys. A key stands for all that lies beneath it."
    yield "## Renamed"
    yield _table(("Their key", "Becomes"), renamed)
    yield "## Without effect"
    yield _table(("Their keys", "Reason"), ((_listed(keys), reason) for reason, keys in idle.items()))
    yield "## Refused, unless the value asks for nothing new"
    yield _table(("Their keys", "Reason and remedy"), ((_listed(keys), reason) for reason, keys in refused.items()))
    yield "## Depending on the value or on other keys"
    yield "Add `--print-config` to your line to see what becomes of these."
    yield "\n".join(f"- `{key}`" for key in dependent)


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(f"`{key}`" for key in keys)


if __name__ == "__main__":
    for file, page in pages().items():
        (FOLDER / file).write_text(page)
