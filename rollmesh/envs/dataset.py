"""A data set and reward functions as an environment, with tools if it is given any. See docs/guides/rewards.md."""

import asyncio
import os
import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from rollmesh.config.explain import validated
from rollmesh.config.schema import Images, Name, Number
from rollmesh.data.rows import SAVED_MARKER, Rows
from rollmesh.data.sources import Source
from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.env import Env
from rollmesh.harness.images import with_images_prepared
from rollmesh.harness.judge import GroupJudge, GroupJudgeSettings
from rollmesh.harness.mcp_tools import Connection, McpServer
from rollmesh.harness.messages import from_messages
from rollmesh.harness.rewards import Case, Rewards
from rollmesh.harness.settings import LISTED, EnvSettings, Names
from rollmesh.harness.tools import FunctionTool, Tool, Toolbox, read_reply
from rollmesh.types import IMAGE_PLACE, Observation, Outcome, Transcript, Turn
from rollmesh.utils.functions import Function
from rollmesh.utils.shutdown import run_to_end

_EVALUATION_SPLITS = "test", "validation", "train"
_OTHER_MEDIA = "videos", "audios"
_MCP_START_SECONDS = 120
_SPELLED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:.*\}\s*\]\s*""", re.DOTALL)


class Settings(EnvSettings):
    path: Annotated[Names, Field(min_length=1)]
    """A file, a pattern, a folder, a name on the Hugging Face hub, or a list of those."""
    eval_path: Names = Field(default=[])
    """The rows to evaluate on. Without it, or where it names the same files, the task's `holdout` applies."""
    split: Name = "train"
    """The split of a folder or a hub data set."""
    eval_split: Name | None = None
    """null is `test`, or else `validation`. Without `eval_path`, it takes that split of `path`."""
    subset: Name | None = None
    """For a folder or a hub data set. null is the card's default, `default`, `main` or the only one."""
    revision: Name | None = None
    """For a hub data set; null is `main`. A cached data set is not looked up again, so name one to get newer rows."""
    encoding: Name | None = None
    """For text that is not UTF-8, UTF-16 or UTF-32, such as `cp1252`. A byte order mark overrides it."""
    prompt_key: Name = "prompt"
    """The column that holds the prompt."""
    image_key: Name | None = None
    """The column that holds the images; null is `images`, or else `image`."""
    data_source_key: Name = "data_source"
    """The column that a reward function gets as `data_source`."""
    rewards: Names = Field(default=[])
    """The reward functions, each as `module:function` or `file.py:function`."""
    weights: Annotated[list[Number], LISTED] | None = None
    """What each reward function's score is multiplied by; null is 1 for each."""
    reward_kwargs: dict[str, Any] = Field(default={})
    """Constants that a reward function may take by name."""
    judge: GroupJudgeSettings | None = None
    tools: Names = Field(default=[])
    """The functions that the model may call."""
    mcp: Annotated[list[McpServer], LISTED] = Field(default=[])

    @model_validator(mode="after")
    def _has_rewards(self) -> Self:
        if not (self.rewards or self.judge):
            raise ValueError(
                "a data set needs a reward: give rewards=[module:function], or custom_reward_function.path=FILE. "
                "verl's built-in scorers, which go by data_source, do not exist here"
            )
        if self.weights is not None and len(self.weights) != len(self.rewards):
            raise ValueError(f"weights has {len(self.weights)} number(s), and rewards {len(self.rewards)} function(s)")
        return self

    def training_files(self) -> list[Path]:
        return [file for name in self.path for file in self._files("path", name, [self.split])]

    def evaluation_files(self) -> list[Path]:
        """Without those that are trained on. With none left, `holdout` splits the rows."""
        names = self.eval_path or (self.path if self.eval_split else [])
        splits = [self.eval_split] if self.eval_split else _EVALUATION_SPLITS
        trained = {file.resolve() for file in self.training_files()} if names else set()
        files = [file for name in names for file in self._files("eval_path", name, splits)]
        return [file for file in files if file.resolve() not in trained]

    def _files(self, key: str, name: str, splits: Sequence[str]) -> list[Path]:
        """Of the first of these splits that the data set has."""
        for folder in (Path(os.path.expanduser(name), split) for split in ("", *splits)):
            if (folder / SAVED_MARKER).exists():
                return [folder]
        where = {"dataset_path": name, **self.model_dump(include={"subset", "revision", "encoding"})}
        for split in splits[:-1]:
            with suppress(InputError):
                return validated(Source, where | {"split": split}).files()
        try:
            return validated(Source, where | {"split": splits[-1]}).files()
        except InputError as error:
            raise InputError(f"{key}: {str(error).removeprefix('dataset_path: ')}") from None


class _Loaded:
    """What all the episodes of a task share. Its last `held_out` rows are those of `eval_path`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        functions = [Function(name, "reward") for name in settings.rewards]
        weights = [1.0] * len(functions) if settings.weights is None else list(settings.weights)
        if settings.judge:
            functions.append(Function("judge", "the", GroupJudge(settings.judge)))
            weights.append(settings.judge.weight)
        self.rewards = Rewards(functions, weights, settings.reward_kwargs)
        self.tools: list[Tool] = [FunctionTool(name) for name in settings.tools]
        self.schemas = Toolbox(self.tools).schemas()  # and those of the MCP servers, once they have been asked

        trained, evaluated = settings.training_files(), settings.evaluation_files()
        self.rows = Rows([*trained, *evaluated], settings.prompt_key, settings.encoding)
        self.image_keys = [settings.image_key] if settings.image_key else ["images", "image"]
        self.held_out = len(self.rows) - self.rows.starts[len(trained)]
        if settings.image_key and settings.image_key not in self.rows.columns:
            raise InputError(f"image_key: there is no column {settings.image_key!r}")

    def check_file(self, start: int) -> None:
        """By its own columns, and its first row."""
        opening, (path, _) = self.opening(start), self.rows.place(start)
        try:
            with_images_prepared(opening, Images())
        except EnvFault as fault:
            raise InputError(f"{path}: row 1: {fault}") from None
        row = self.rows[start]
        try:
            self.rewards.check(self.columns({name: row[name] for name in self.rows.columns_at(start)}))
        except InputError as error:
            raise InputError(f"{error} (in {path})") from None

    def opening(self, index: int) -> Observation:
        row, (path, number) = self.rows[index], self.rows.place(index)
        images: Any = next((row[key] for key in self.image_keys if row.get(key) not in (None, "", [])), [])

        def locate(name: str) -> Path:
            beside = path.parent / os.path.expanduser(name)
            return beside if beside.exists() else Path(name)

        try:
            if unread := [key for key in _OTHER_MEDIA if row.get(key)]:
                raise EnvFault(f"a prompt may hold text and images, and this one has {unread[0]}")
            return from_messages(self._asked(row), images if isinstance(images, list) else [images], locate)
        except EnvFault as fault:
            raise EnvFault(f"{path}: row {number}: {fault}") from None

    def case(self, index: int, turns: Sequence[Turn], token_ids: Sequence[int] = ()) -> Case:
        row = self.rows[index]
        prompt = row[self.settings.prompt_key]
        answered = [message for turn in turns for message in _messages_of(turn, self.schemas)]
        return Case(
            row=row,
            columns=self.columns(row),
            prompt=prompt if isinstance(prompt, list) else str(prompt),
            asked=self._asked(row),
            answered=answered or [{"role": "assistant", "content": ""}],
            completion=str(turns[-1].reply) if turns else "",
            token_ids=token_ids,
        )

    def columns(self, row: Mapping[str, Any]) -> dict[str, Any]:
        """With the names under which verl gives some of them."""
        columns = {name: value for name, value in row.items() if name != self.settings.prompt_key}
        if self.settings.data_source_key in row:
            columns["data_source"] = row[self.settings.data_source_key]
        model = row.get("reward_model")
        if row.get("ground_truth") is None and isinstance(model, Mapping) and "ground_truth" in model:
            columns["ground_truth"] = model["ground_truth"]
        return columns | {"extra_info": row.get("extra_info") or {}}

    def _asked(self, row: Mapping[str, Any]) -> list[Any]:
        prompt = row[self.settings.prompt_key]
        if isinstance(prompt, Mapping):
            raise EnvFault(f"{self.settings.prompt_key!r} should be text or a list of messages, not {prompt!r:.60}")
        if isinstance(prompt, str) and _SPELLED_MESSAGES.fullmatch(prompt):
            raise EnvFault(
                f"{self.settings.prompt_key!r} is text that spells a list of messages. Store the list itself, in JSON "
                "Lines or Parquet"
            )
        return prompt if isinstance(prompt, list) else [{"role": "user", "content": str(prompt)}]


_loaded: dict[str, _Loaded] = {}
_loading = threading.Lock()


def _load(config: Mapping[str, Any], anew: bool = False) -> _Loaded:
    """Once in a process, so that a file which is edited during a run changes nothing; and `anew` as a run starts."""
    key = _key(config)
    with _loading:
        if anew or key not in _loaded:
            _loaded[key] = _Loaded(Settings.of(config))
        return _loaded[key]


async def _load_aside(config: Mapping[str, Any]) -> _Loaded:
    """The rows are read on another thread. The user's modules are imported on this one, since some set up signals."""
    if loaded := _loaded.get(_key(config)):
        return loaded
    settings = Settings.of(config)
    for name in (*settings.rewards, *settings.tools):
        Function(name, "function")
    return await asyncio.to_thread(_load, config)


def _key(config: Mapping[str, Any]) -> str:
    return repr((os.getcwd(), config))


class Dataset(Env):
    """The model answers a row's prompt. A reply that calls no tool is its answer, and ends the episode."""

    introduces_tools = True

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__(config)
        self._connections = AsyncExitStack()
        self._turns: list[Turn] = []

    async def reset(self, seed: int) -> Observation:
        self._task = await _load_aside(self.config)
        self._index, self._turns = seed, []
        self._toolbox = await _toolbox(self._task, self._connections)
        return await asyncio.to_thread(self._task.opening, seed)

    def tools(self) -> Sequence[Mapping[str, Any]] | None:
        return self._toolbox.schemas() or None

    async def step(self, reply: str) -> Outcome:
        counts = {"tool_calls": 0.0, "tool_errors": 0.0} if self.tools() else {}
        outcome = await self._toolbox.answer(reply) or Outcome(Observation(""), done=True, components=counts)
        self._turns.append(Turn(reply, outcome))
        return outcome

    async def finish(self) -> Outcome:
        return await self._task.rewards.of_episode(self._task.case(self._index, self._turns), self.training_progress)

    def scores_groups(self) -> bool:
        return self._task.rewards.scores_groups

    async def score_group(self, seed: int, episodes: Sequence[Transcript]) -> Sequence[Outcome | None]:
        task = await _load_aside(self.config)
        cases = [task.case(seed, episode.turns, episode.token_ids) for episode in episodes]
        so_far = [episode.final or Outcome(Observation("")) for episode in episodes]
        return await task.rewards.of_group(cases, so_far, self.training_progress)

    async def close(self) -> None:
        await self._connections.aclose()

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int:
        # Every run asks this first, so what cannot work is refused before anything heavy starts.
        task = _load(config, anew=True)
        for start in task.rows.starts[:-1]:
            task.check_file(start)
        run_to_end(_try_tools(task))
        return len(task.rows)

    @classmethod
    def evaluation_size(cls, config: Mapping[str, Any]) -> int:
        return _load(config).held_out

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> Sequence[str]:
        """A row is its prompt and images, so a corrected answer or a new index leaves it the same row.

        Where all rows have one prompt, their other columns tell them apart.
        """
        task = _load(config)
        shown = [task.settings.prompt_key, *task.image_keys]
        ids = task.rows.digests(shown)
        return ids if len(set(ids)) > 1 else task.rows.digests(task.rows.columns)

    @classmethod
    def row_prompts(cls, config: Mapping[str, Any]) -> Iterator[str]:
        task = _load(config)
        return map(_last_question, task.rows.column(task.settings.prompt_key))

    @classmethod
    def data_files(cls, config: Mapping[str, Any]) -> Sequence[Path]:
        settings = Settings.of(config)
        return [*settings.training_files(), *settings.evaluation_files()]

    @classmethod
    def turn_limit(cls, config: Mapping[str, Any]) -> int | None:
        return None if cls.reads_calls(config) else 1

    @classmethod
    def reads_calls(cls, config: Mapping[str, Any]) -> bool:
        return bool(config.get("tools") or config.get("mcp"))


def _last_question(prompt: Any) -> str:
    asked = [message for message in prompt if message.get("role") == "user"] if isinstance(prompt, list) else []
    content = asked[-1].get("content") if asked else prompt
    if not isinstance(content, list):
        return str(content)
    return "".join(part if isinstance(part, str) else part.get("text") or IMAGE_PLACE for part in content)


async def _toolbox(task: _Loaded, connections: AsyncExitStack) -> Toolbox:
    """An episode has a connection of its own to each server, so that it meets no other episode's state."""
    tools = list(task.tools)
    for server in task.settings.mcp:
        connections.push_async_callback((connection := Connection(server)).close)
        tools += await connection.tools()
    toolbox = Toolbox(tools)
    task.schemas = toolbox.schemas()
    return toolbox


async def _try_tools(task: _Loaded) -> None:
    try:
        async with AsyncExitStack() as connections, asyncio.timeout(_MCP_START_SECONDS):
            await _toolbox(task, connections)
    except TimeoutError:
        raise InputError(f"mcp: the servers did not list their tools within {_MCP_START_SECONDS} s") from None


def _messages_of(turn: Turn, schemas: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """A reply and the results of its calls, as TRL gives them to a reward."""
    if turn.outcome.done:
        return [{"role": "assistant", "content": str(turn.reply)}]
    text, calls, _ = read_reply(turn.reply, schemas)
    reply: dict[str, Any] = {"role": "assistant", "content": text}
    if calls:
        reply["tool_calls"] = [call.for_template() for call in calls]
    results = zip_longest(turn.outcome.observation.messages, [call.name for call in calls])
    return [reply, *({"role": "tool", "name": name, "content": result.text} for result, name in results)]
