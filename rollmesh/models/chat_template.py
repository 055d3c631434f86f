"""Finds a chat template in a file or among a model's files, without loading the model or its tokenizer."""

import json
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollmesh.config import load_config
from rollmesh.config.schema import ModelConfig
from rollmesh.errors import InputError
from rollmesh.utils.redaction import describe

_FILES = ["chat_template.jinja", "chat_template.json", "tokenizer_config.json", "additional_chat_templates/*.jinja"]
_AFTER_CALLS = "<|call|>", "<|eom_id|>", "<|observation|>", "<|tool_response>"  # gpt-oss, Llama 3, GLM and Gemma 4


def read_template(key: str, name: str) -> str:
    """`name` is a Jinja file, a model's folder or a model on the hub. `key` is the setting that gave it."""
    path = Path(os.path.expanduser(name))
    if not path.exists():
        if name.startswith((".", "/", "~")) or path.suffix in (".jinja", ".json"):
            raise InputError(f"{key}: there is no file or folder {name}")
        path = _fetched(key, name)
    try:
        template = _in_folder(path) if path.is_dir() else _in_file(path)
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(f"{key}: cannot read {name}: {describe(error).splitlines()[0]}") from None
    if not ("{{" in template or "{%" in template):
        raise InputError(f"{key}: {name} has no chat template")
    return template


def template_to_imitate(config: ModelConfig, warn: Callable[[str], None]) -> tuple[str, dict[str, Any]] | None:
    """The template and its variables, where a person or a script plays the model. That must work offline too."""
    variables = {"bos_token": "", "eos_token": "", **config.chat_template_kwargs}
    if config.chat_template:
        return read_template("model.chat_template", config.chat_template), variables
    if config.path == load_config().model.path:  # whose template knows neither tools nor thoughts
        return None
    try:
        return read_template("model.path", config.path), variables
    except InputError as error:
        warn(f"{error}, so tool calls are read between <tool_call> tags")
        return None


def as_one(template: str | Mapping[str, str]) -> str:
    """A model may have a template of its own for conversations with tools, which `apply_chat_template` then takes."""
    if isinstance(template, str):
        return template
    if not ("default" in template and "tool_use" in template):
        return template.get("default") or template.get("tool_use", "")
    with_tools, without = (template[name].removesuffix("\n") for name in ("tool_use", "default"))  # as Jinja would
    return "{% if tools %}\n" + with_tools + "{%+ else %}\n" + without + "{%+ endif %}"


def ends_of_replies(tokenizer: Any, variables: Mapping[str, Any]) -> set[int]:
    """The tokens with which the tokenizer's chat template ends a reply. A base model's own settings lack them."""
    ask, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": "ProbeAnswer"}

    def ending(*chat: dict[str, str]) -> str:
        try:
            written = tokenizer.apply_chat_template(list(chat), tokenize=False, **variables)
        except Exception as error:
            raise InputError(f"model.chat_template: it cannot write a conversation: {describe(error)}") from None
        return written.partition(reply["content"])[2].strip()

    added = tokenizer.get_added_vocab()
    end = ending(ask, reply) or ending(ask, reply, ask)  # in some, the next message's role ends a reply
    if not (token := max((token for token in added if end.startswith(token)), key=len, default=None)):
        raise InputError(
            f"model.chat_template: it follows a reply with {end[:40]!r}, which starts with no special token of this "
            "model's, so replies would not end; choose another template, or set model.stop_tokens"
        )
    after_calls = [token for token in _AFTER_CALLS if token in added and token in tokenizer.chat_template]
    return {added[token] for token in (token, *after_calls)}


def _in_folder(folder: Path) -> str:
    files = [folder / name for name in _FILES[:3] if (folder / name).exists()]
    template = next(filter(None, map(_in_file, files)), "")
    if (for_tools := folder / "additional_chat_templates" / "tool_use.jinja").exists():
        return as_one({"default": template, "tool_use": _in_file(for_tools)})
    return template


def _in_file(file: Path) -> str:
    text = file.read_text(encoding="utf-8-sig")
    if file.suffix != ".json":
        return text
    found: Any = json.loads(text).get("chat_template") or ""
    return as_one({one["name"]: one["template"] for one in found} if isinstance(found, list) else found)


def _fetched(key: str, name: str) -> Path:
    """A template that is cached is used without asking the hub."""
    from huggingface_hub import snapshot_download

    with suppress(OSError, ValueError):
        if _in_folder(folder := Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))):
            return folder
    try:
        return Path(snapshot_download(name, allow_patterns=_FILES))
    except Exception as error:
        reason = describe(error).splitlines()[0][:200]
        raise InputError(f"{key}: {name} is no file or folder, and the hub did not give it ({reason})") from None
