"""A chat completion, put as the response that `/v1/responses` gives."""

import json
from collections.abc import Iterator
from typing import Any

from rollmesh.web.openai.request import ChatRequest

Record = dict[str, Any]


def as_response(request: ChatRequest, completion: Record) -> Record:
    (choice,) = completion["choices"]
    cut, usage = choice["finish_reason"] == "length", completion["usage"]
    stem, status = completion["id"].removeprefix("chatcmpl-"), "incomplete" if cut else "completed"
    return {
        "id": f"resp_{stem}",
        "object": "response",
        "created_at": completion["created"],
        "model": completion["model"],
        "status": status,
        "error": None,
        "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
        "output": list(_items(choice["message"], stem, status)),
        "tools": [_flat(tool) for tool in request.tools],
        "tool_choice": _flat(request.tool_choice),
        "parallel_tool_calls": request.parallel_tool_calls,
        "text": {"format": _flat(request.response_format)},
        "metadata": request.metadata,
        "store": False,
        "usage": {
            "input_tokens": usage["prompt_tokens"],
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": usage["completion_tokens"],
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": usage["total_tokens"],
        },
    }


def response_events(response: Record) -> Iterator[str]:
    """A finished response as server-sent events."""
    begun: Record = {**response, "status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[tuple[str, Record]] = [("created", {"response": begun}), ("in_progress", {"response": begun})]
    for index, item in enumerate(response["output"]):
        events += [(name, {"output_index": index, **fields}) for name, fields in _item_events(item)]
    events.append((response["status"], {"response": response}))
    for number, (name, fields) in enumerate(events):
        event = {"type": f"response.{name}", "sequence_number": number, **fields}
        yield f"event: {event['type']}\ndata: {json.dumps(event)}\n\n"


def _items(message: Record, stem: str, status: str) -> Iterator[Record]:
    calls = message.get("tool_calls", ())
    if thoughts := message.get("reasoning_content"):
        part: Record = {"type": "reasoning_text", "text": thoughts}
        yield {"type": "reasoning", "id": f"rs_{stem}", "summary": [], "content": [part]}
    if message["content"] or not calls:
        part = {"type": "output_text", "text": message["content"], "annotations": []}
        yield {"type": "message", "id": f"msg_{stem}", "role": "assistant", "status": status, "content": [part]}
    for index, call in enumerate(calls):
        ids = {"id": f"fc_{stem}_{index}", "call_id": call["id"]}
        yield {"type": "function_call", **ids, "status": "completed", **call["function"]}


def _item_events(item: Record) -> Iterator[tuple[str, Record]]:
    place: Record = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": {**item, "status": "in_progress", "arguments": ""}}
        yield "function_call_arguments.delta", {**place, "delta": item["arguments"]}
        yield "function_call_arguments.done", {**place, "name": item["name"], "arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
        yield "content_part.added", {**place, "part": {**part, "text": ""}}
        yield f"{part['type']}.delta", {**place, "delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", {**place, "text": part["text"], "logprobs": []}
        yield "content_part.done", {**place, "part": part}
    yield "output_item.done", {"item": item}


def _flat(value: Any) -> Any:
    """Without the key under which the chat API nests a value's fields."""
    match value:
        case {"type": "allowed_tools", "allowed_tools": allowed}:
            return {"type": "allowed_tools", "mode": allowed["mode"], "tools": list(map(_flat, allowed["tools"]))}
        case {"type": str(kind)} if isinstance(value.get(kind), dict):
            return {"type": kind, **value[kind]}
    return value
