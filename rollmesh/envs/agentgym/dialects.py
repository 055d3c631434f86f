"""How each of AgentGym's servers is spoken to, and what its answers mean."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, Field, StrictBool, TypeAdapter

from rollmesh.envs.agentgym import prompts

_Score = Annotated[float, Field(allow_inf_nan=False)]
_TEXT = TypeAdapter(str)


@dataclass(frozen=True)
class ServerState:
    """`score` is what the whole episode is worth if it ends here."""

    text: str
    score: float = 0.0
    done: bool = False
    success: bool = False
    valid: bool = True


class _Step(BaseModel):
    observation: str
    reward: _Score
    done: StrictBool


class _ScoredStep(_Step):
    score: _Score


class _Start(BaseModel):
    observation: str
    score: _Score = 0.0


class _DescribedStart(_Start):
    task_description: str


class _BrowserStep(BaseModel):
    observation: str
    reward: _Score
    terminated: StrictBool
    truncated: StrictBool = False
    info: dict[str, Any] | None = {}


class Dialect:
    """Methods that read an answer raise ValueError if it reports a failure or has another shape."""

    id_key = "id"
    item_key = "data_idx"
    create_body: ClassVar[Mapping[str, Any] | None] = None
    reset_body: ClassVar[Mapping[str, Any]] = {}
    greeting = "ok"
    items: Sequence[int] | None = None
    """What is played without an items file. None if any number is an item."""
    same_everywhere = True
    """Whether an item is the same task on every server."""
    opens_with_observation = False
    """Whether the first observation has to be fetched after the reset."""
    turns: int
    prompt: str
    reminder = "Give exactly one action, on a line that starts with 'Action:'."

    def action(self, reply: str) -> str | None:
        """What to send for the model's reply. None if it holds no action."""
        _, *actions = reply.split("Action:")
        if len(actions) != 1:
            return None
        line = actions[0].lstrip().partition("\n")[0]
        return " ".join(re.sub(r"[^A-Za-z0-9, ]", "", line).split()) or None

    def started(self, answer: Any) -> ServerState:
        start = _Start.model_validate(answer)
        return ServerState(start.observation, start.score)

    def observed(self, answer: Any) -> ServerState:
        return ServerState(_TEXT.validate_python(answer))

    def stepped(self, answer: Any) -> ServerState:
        step = _Step.model_validate(answer)
        return ServerState(step.observation, step.reward, step.done, success=step.done and step.reward >= 1)

    def closed(self, answer: Any) -> bool:
        """Whether the instance is gone. An answer of `false` means that it already was."""
        return True


class TextCraft(Dialect):
    create_body: ClassVar = {}
    greeting = "This is environment TextCraft."
    items = range(544)
    same_everywhere = False  # the goals are numbered in the order in which the server's disk lists their recipes
    turns = 30
    prompt = prompts.TEXTCRAFT

    def stepped(self, answer: Any) -> ServerState:
        state = super().stepped(answer)
        known = not state.text.startswith(("Could not execute", "Wrong item format"))
        return ServerState(state.text, state.score, state.done, state.success, known)


class BabyAI(Dialect):
    greeting = "This is environment BabyAI."
    turns = 20
    prompt = prompts.BABYAI

    def stepped(self, answer: Any) -> ServerState:
        step = _ScoredStep.model_validate(answer)
        known = not step.observation.startswith("The action is not recognized")
        return ServerState(step.observation, step.score, step.done, step.done and step.reward > 0, known)


class SciWorld(Dialect):
    greeting = "This is environment ScienceWorld."
    items = range(4639)
    turns = 30
    prompt = prompts.SCIWORLD

    def action(self, reply: str) -> str | None:
        _, marker, action = reply.rpartition("Action:")
        return (marker and action.strip()) or None

    def started(self, answer: Any) -> ServerState:
        start = _DescribedStart.model_validate(answer)
        return ServerState(f"{start.task_description}\n{start.observation}", start.score)

    def stepped(self, answer: Any) -> ServerState:
        step = _ScoredStep.model_validate(answer)
        known = not step.observation.startswith("No known action")
        return ServerState(step.observation, step.score, step.done, step.score >= 100, known)


class WebArena(Dialect):
    id_key = "env_idx"
    item_key = "idx"
    reset_body: ClassVar = {"seed": 0}
    items = range(812)
    opens_with_observation = True  # the reset's own lacks the objective
    turns = 15
    prompt = prompts.WEBARENA
    reminder = "Give one action between triple backticks, such as ```click [12]```."

    # The server reports every exception alike. These are the reply's doing: its parser's, and a character in `type`
    # for which it has no key.
    _BAD_ACTION = re.compile(r"Cannot parse action|Invalid (\w+ )?action|'(.|\\\w+)'$")

    def action(self, reply: str) -> str | None:
        parts = reply.split("```", 2)
        return reply if len(parts) == 3 and parts[1].strip() else None

    def started(self, answer: Any) -> ServerState:
        if (state := super().started(answer)).text == "TimeoutError":
            raise ValueError("TimeoutError, which it says of any failed reset")
        return state

    def stepped(self, answer: Any) -> ServerState:
        step = _BrowserStep.model_validate(answer)
        if step.terminated:
            return ServerState(step.observation, step.reward, done=True, success=step.reward >= 1)
        if step.info is None and not step.reward:
            if not self._BAD_ACTION.match(step.observation):
                raise ValueError(step.observation or "an exception without a message")
            return ServerState(f"{step.observation}\n{self.reminder}", valid=False)
        # Until `stop`, the reward only says whether the browser carried the action out.
        return ServerState(step.observation, done=step.truncated, valid=not (step.info or {}).get("fail_error"))

    def closed(self, answer: Any) -> bool:
        return not (isinstance(answer, dict) and str(answer.get("closed")).startswith("Close Env"))


class SearchQA(Dialect):
    id_key = "env_idx"
    item_key = "id"
    create_body: ClassVar = {"id": 0}
    items = range(51713, 221328)  # those below are its test questions
    turns = 5
    prompt = prompts.SEARCHQA
    reminder = "Give either <search>query</search> or <answer>answer</answer>."

    def action(self, reply: str) -> str | None:
        tagged = any(f"</{tag}>" in reply.partition(f"<{tag}>")[2] for tag in ("search", "answer"))
        return reply if tagged else None

    def started(self, answer: Any) -> ServerState:
        return self.observed(answer)


DIALECTS: Mapping[str, Dialect] = {
    "babyai": BabyAI(),
    "sciworld": SciWorld(),
    "searchqa": SearchQA(),
    "textcraft": TextCraft(),
    "webarena": WebArena(),
}
