"""A request to `/v1/responses`, put as the chat request that asks for the same."""

import json
from typing import Any

from rollmesh.web.openai.request import ChatRequest, checked_request, given_in
from rollmesh.web.server import Refusal

_STATELESS = "no response is kept, so send the whole conversation as input"
_REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "no prompt is kept, so send instructions",
    "background": "the response comes when it is complete",
    "context_management": "the input is never shortened",
}
_ONLY_IN_CHAT = {"messages", "response_format", "max_tokens", "max_completion_tokens"}


def parse_responses_request(body: bytes) -> ChatRequest:
    given = given_in(body)
    for key, why in _REFUSED.items():
        if given.pop(key, None):
            raise Refusal(400, "unsupported_parameter", f"{key} cannot be given: {why}")
    if foreign := given.keys() & _ONLY_IN_CHAT:
        raise Refusal(400, "invalid_request", f"{min(foreign)} belongs to /v1/chat/completions")
    _drop_options(given)
    instructions = [{"role": "system", "content": text}] if (text := given.pop("instructions", "")) else []
    given["messages"] = instructions + _messages(given.pop("input", None))
    given["response_format"] = _response_format(given.pop("text", {}))
    if "max_output_tokens" in given:
        given["max_tokens"] = given.pop("max_output_tokens")
    if isinstance(given.get("tools"), list):
        given["tools"] = [_nested(tool, "function") for tool in given["tools"]]
    match given.get("tool_choice"):
        case {"type": "allowed_tools", "mode": mode, "tools": list(tools)}:
            allowed = {"mode": mode, "tools": [_nested(tool, "function") for tool in tools]}
            given["tool_choice"] = {"type": "allowed_tools", "allowed_tools": allowed}
        case dict(choice):
            given["tool_choice"] = _nested(choice, "function")
    # Here a last message of the assistant's is history, and is not continued.
    return checked_request({"continue_final_message": False, **given})


def _drop_options(given: dict[str, Any]) -> None:
    """Those that ask for nothing which the response lacks."""
    given.pop("max_tool_calls", None)  # of OpenAI's built-in tools
    given.pop("reasoning", None)  # a hint for OpenAI's models, like text.verbosity; the Agents SDK sends both unasked
    include = given.pop("include", [])
    if given.pop("truncation", "disabled") != "disabled":
        raise Refusal(400, "unsupported_parameter", 'truncation can only be "disabled": the input is never shortened')
    if not isinstance(include, list) or "message.output_text.logprobs" in include:
        raise Refusal(400, "unsupported_parameter", "include cannot ask for log-probs: a run stores them itself")


def _messages(items: Any) -> list[dict[str, Any]]:
    """A reply's text and its calls are items of their own here, and one message in a chat."""
    if isinstance(items, str):
        return [{"role": "user", "content": items}]
    if not (isinstance(items, list) and items):
        raise Refusal(400, "invalid_request", "input should be text, or a list of items")
    messages: list[dict[str, Any]] = []
    for index, item in enumerate(items):
        match item:
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
                messages[-1].setdefault("tool_calls", []).append(call)
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append({"role": "tool", "tool_call_id": call_id, "content": _content(output)})
            case {"type": "reasoning"}:
                pass  # a reply is known again by its text and its calls, and gets its thoughts back from there
            case {"role": role, "content": content} if item.get("type", "message") == "message":
                messages.append({"role": role, "content": _content(content)})
            case _:
                known = "a message, function_call, function_call_output or reasoning"
                raise Refusal(400, "invalid_request", f"input.{index} should be {known}, not {json.dumps(item):.80}")
    return messages


def _content(content: Any) -> Any:
    return [_part(part) for part in content] if isinstance(content, list) else content


def _part(part: Any) -> Any:
    match part:
        case {"type": "input_text" | "output_text", "text": text}:
            return {"type": "text", "text": text}
        case {"type": "input_image", "image_url": str(url)}:
            return {"type": "image_url", "image_url": url}
        case {"type": "refusal"}:
            return part
    raise Refusal(400, "invalid_request", "input: a content part should be text, or an input_image with an image_url")


def _response_format(text: Any) -> Any:
    if not isinstance(text, dict):
        raise Refusal(400, "invalid_request", "text should be a mapping with a format")
    return _nested(text.get("format") or {"type": "text"}, "json_schema")


def _nested(value: Any, kind: str) -> Any:
    """The chat API puts the fields of a value of this `kind` under a key of that name."""
    if not (isinstance(value, dict) and value.get("type") == kind):
        return value
    return {"type": kind, kind: {key: field for key, field in value.items() if key != "type" and field is not None}}
