"""A chat request, checked. What the engines cannot do exactly is refused, and never quietly left out."""

import base64
import io
import json
import re
from typing import Annotated, Any, Literal, Self

import PIL.Image
from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from rollmesh.config.explain import explain
from rollmesh.config.schema import Count, Integer, Name, Temperature
from rollmesh.replies.calls import ToolCall
from rollmesh.web.openai.shape import Shape, shape_of
from rollmesh.web.server import Refusal

_FORMATS = "PNG", "JPEG", "WEBP", "GIF"
_DATA_URL = re.compile(r"data:[^,]*;base64,")
_WITHOUT_EFFECT = {"user", "store", "service_tier", "safety_identifier", "reasoning_effort", "verbosity"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
_WHOLE = "replies are sampled from the model's whole distribution, so that their log-probs are exact"
# The values that ask for nothing, and why no other is taken.
_NEUTRAL: dict[str, tuple[list[Any], str]] = {
    "top_p": ([1], _WHOLE),
    "top_k": ([0, -1], _WHOLE),
    "min_p": ([0], _WHOLE),
    "frequency_penalty": ([0], _WHOLE),
    "presence_penalty": ([0], _WHOLE),
    "repetition_penalty": ([1], _WHOLE),
    "logit_bias": ([{}], _WHOLE),
    "n": ([1], "send a request for each reply"),
    "logprobs": ([False], "a run stores them with its episodes"),
    "top_logprobs": ([0], "a run stores the sampled tokens' log-probs with its episodes"),
    "modalities": ([["text"]], "replies are text"),
    "chat_template_kwargs": ([{}], "set model.chat_template_kwargs"),
}


class Said(BaseModel):
    """A message. Its `content` says `<image>` in the place of each image.

    `call_ids` are those of its `tool_calls`; or, in a tool's result, that of the call which it answers.
    """

    model_config = ConfigDict(frozen=True)

    role: Literal["system", "user", "assistant", "tool"]
    content: str
    images: tuple[bytes, ...] = Field(repr=False)
    tool_calls: tuple[ToolCall, ...]
    call_ids: tuple[str, ...] = ()
    thoughts: str = ""

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, message: Any) -> Any:
        if not isinstance(message, dict):
            return message
        role, content = message.get("role"), message.get("content") or ""
        parts = [_part(part) for part in (content if isinstance(content, list) else [content])]
        images = [part for part in parts if isinstance(part, bytes)]
        calls = message.get("tool_calls") or []
        if images and role == "assistant":
            raise ValueError("an assistant message cannot hold images")
        if calls and not (role == "assistant" and isinstance(calls, list)):
            raise ValueError("tool_calls should be a list, in an assistant message")
        return {
            "role": "system" if role == "developer" else role,
            "content": "".join(part if isinstance(part, str) else "<image>" for part in parts),
            "thoughts": message.get("reasoning_content") or message.get("reasoning") or "",
            "images": images,
            "tool_calls": [_call(call) for call in calls],
            "call_ids": [str(call.get("id")) for call in calls]
            or [str(message.get("tool_call_id"))] * (role == "tool"),
        }


class ChatRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    messages: Annotated[list[Said], Field(min_length=1)]
    model: str = ""
    tools: list[dict[str, Any]] = []
    tool_choice: Any = "auto"
    response_format: Any = {"type": "text"}
    parallel_tool_calls: bool = True
    max_tokens: Count | None = Field(None, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    temperature: Temperature | None = None
    seed: Integer | None = None
    stop: Annotated[list[Name], Field(max_length=16)] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None

    @property
    def prefilled(self) -> bool:
        """Whether the reply goes on from the last message."""
        last = self.messages[-1]
        declined = self.continue_final_message is False or self.add_generation_prompt
        return last.role == "assistant" and not (last.tool_calls or declined)

    @property
    def history(self) -> list[Said]:
        return self.messages[:-1] if self.prefilled else self.messages

    @property
    def prefill(self) -> str:
        return self.messages[-1].content if self.prefilled else ""

    @property
    def shape(self) -> Shape | None:
        return shape_of(self.tools, self.tool_choice, self.response_format, self.parallel_tool_calls)

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("tools")
    @classmethod
    def _functions(cls, tools: list[dict[str, Any]]) -> list[dict[str, Any]]:
        names = [tool["function"].get("name") if isinstance(tool.get("function"), dict) else None for tool in tools]
        if not all(name and isinstance(name, str) for name in names):
            raise ValueError('each should be {"type": "function", "function": {"name": ...}}')
        return tools

    @model_validator(mode="after")
    def _has_a_shape_that_can_be(self) -> Self:
        shape_of(self.tools, self.tool_choice, self.response_format, self.parallel_tool_calls)
        return self

    @model_validator(mode="after")
    def _continues_something(self) -> Self:
        if not self.history:
            raise ValueError("messages: a prefilled reply needs a message before it")
        if (self.continue_final_message or self.add_generation_prompt is False) and not self.prefilled:
            raise ValueError(
                "to continue a message, end with an assistant's text, and leave continue_final_message and "
                "add_generation_prompt out or set them to true and false"
            )
        return self


def parse_request(body: bytes) -> ChatRequest:
    return checked_request(given_in(body))


def given_in(body: bytes) -> dict[str, Any]:
    """The parameters that say something."""
    try:
        given = json.loads(body)
    except (ValueError, RecursionError):
        given = None
    if not isinstance(given, dict):
        raise Refusal(400, "invalid_request", "the body should be a JSON object")
    return {key: value for key, value in given.items() if value is not None and key not in _WITHOUT_EFFECT}


def checked_request(given: dict[str, Any]) -> ChatRequest:
    for key, (neutral, why) in _NEUTRAL.items():
        if given.pop(key, neutral[0]) not in neutral:
            raise Refusal(400, "unsupported_parameter", f"{key} can only be {json.dumps(neutral[0])}: {why}")
    if "max_completion_tokens" in given:
        given.pop("max_tokens", None)
    try:
        return ChatRequest.model_validate(given)
    except ValidationError as error:
        raise Refusal(400, "invalid_request", explain(error, ChatRequest)[:500]) from None


def _part(part: Any) -> str | bytes:
    match part:
        case str(text) | {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return _image(url)
    raise ValueError("content should be text, or a list of text and image_url parts")


def _image(url: str) -> bytes:
    if not (heading := _DATA_URL.match(url)):
        raise ValueError("an image should be a base64 data: URL; no other is fetched")
    try:
        content = base64.b64decode(url[heading.end() :])
        PIL.Image.open(io.BytesIO(content), formats=_FORMATS).close()  # PIL runs other programs for some formats
    except (OSError, ValueError, PIL.Image.DecompressionBombError):
        raise ValueError(f"an image is huge, or none of {', '.join(_FORMATS)}") from None
    return content


def _call(call: Any) -> ToolCall:
    match call:
        case {"function": {"name": str(name)} as function}:
            return ToolCall.of(name, function.get("arguments") or {})
    raise ValueError("each of tool_calls should have a function with a name")
