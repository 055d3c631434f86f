"""What the HTTP API takes and gives. The OpenAPI document is made from these, docstrings included."""

import base64
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from rollmesh import types


class Schema(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)


class OpenRequest(Schema, extra="forbid", strict=True):
    task: Annotated[str, Field(max_length=1000)]
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The episode's seed; or its row, where the task has a size."""
    wait: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    """Seconds to wait for a machine or a slot. The default, and the most, is the task's `timeouts.lease`."""


class StepRequest(Schema, extra="forbid", strict=True):
    turn: Annotated[int, Field(ge=1, lt=2**63)]
    """Counted from 1. It makes a request safe to send again."""
    reply: Annotated[str, Field(min_length=0)]  # any bound makes pydantic refuse text that is not valid Unicode
    """The whole reply: the session's `reply_prefix` and `reply_suffix` are not added."""


class Task(Schema):
    name: str
    env: str
    max_turns: int
    size: int | None
    """The number of rows, where the task is a data set."""
    machines: list[str]


class Image(Schema):
    png: Annotated[str, Field(json_schema_extra={"contentEncoding": "base64", "contentMediaType": "image/png"})]
    width: int
    height: int

    @classmethod
    def of(cls, image: types.Image) -> "Image":
        return cls(png=base64.b64encode(image.png).decode(), width=image.size[0], height=image.size[1])


class Observation(Schema):
    text: str
    images: list[Image]
    role: str
    state_key: str | None
    earlier: list["Observation"] = []
    """Further messages, which the model is shown before this one."""

    @classmethod
    def of(cls, seen: types.Observation) -> "Observation":
        images, earlier = list(map(Image.of, seen.images)), list(map(cls.of, seen.earlier))
        return cls(text=seen.text, images=images, role=seen.role, state_key=seen.state_key, earlier=earlier)


class Outcome(Schema):
    observation: Observation
    reward: float
    done: bool
    success: bool
    valid: bool
    """False when the reply was no action that the environment knows."""
    info: Any
    penalty: float
    """The part of `reward` that training leaves out of its normalisation."""
    components: dict[str, float] = {}
    """Named numbers for the metrics, such as the parts of the reward."""

    @staticmethod
    def fields_of(outcome: types.Outcome) -> dict[str, Any]:
        return vars(outcome) | {"observation": Observation.of(outcome.observation)}


Stop = Annotated[
    Literal["done", "turn_limit", "time_limit"] | None,
    Field(description="Why the episode takes no more steps, or null if no step has ended it."),
]


class Opened(Schema):
    id: str
    """Whoever knows it can drive the session."""
    observation: Observation
    system_prompt: str | None
    tools: Any
    """JSON schemas for the chat template, or null."""
    reply_prefix: str
    """What training puts at the start of each reply."""
    reply_suffix: str
    max_turns: int
    idle_seconds: float
    """The session expires after this long without a request."""


class Stepped(Outcome):
    turn: int
    stop: Stop
    repeated: bool
    """True when this is the stored answer to the same request, and the action has not run again."""


class Score(Schema):
    reward: float
    """The sum over the steps and the final scoring."""
    success: bool
    turns: int
    stop: Stop
    final: Outcome | None
    """The environment's final scoring, if it has any."""
    components: dict[str, float] = {}
    """Each is summed over the steps and the final scoring."""


class Status(Schema):
    task: str
    seed: int
    turns: int
    """Steps that have been answered."""
    stop: Stop
    in_progress: bool
    finished: bool


class Problem(Schema):
    error: str
    """A word for programs, such as `wrong_turn`."""
    detail: str
