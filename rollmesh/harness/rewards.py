"""Rewards as functions: each scores an episode or a whole group, and the reward is their weighted sum."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from rollmesh.errors import EnvFault, InputError
from rollmesh.harness.calling import call
from rollmesh.harness.validate import bounded, finite_number
from rollmesh.types import Observation, Outcome, Progress
from rollmesh.utils.functions import Function
from rollmesh.utils.redaction import describe

_OF_AN_EPISODE = "completion", "prompt", "messages", "row", "solution_str"
_OF_A_GROUP = "completions", "prompts", "completion_ids", "rows", "solution_strs"
_FOR_TRL = "trainer_state", "log_extra", "log_metric"
_VERL_PLURALS = {"data_source": "data_sources", "ground_truth": "ground_truths", "extra_info": "extra_infos"}
_VERDICTS = "success", "acc"


@dataclass(frozen=True)
class Case:
    """An episode as its rewards see it. `columns` are the row's, with verl's names for some of them.

    `asked` are the prompt's messages, and `answered` those that follow: replies and tools' results.
    """

    row: Mapping[str, Any]
    columns: Mapping[str, Any]
    prompt: str | Sequence[Mapping[str, Any]]
    asked: Sequence[Mapping[str, Any]]
    answered: Sequence[Mapping[str, Any]]
    completion: str
    token_ids: Sequence[int] = ()

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [dict(message) for message in (*self.asked, *self.answered)]


@dataclass
class _Scores:
    """Of one episode. Each function's own score is the component that bears its name."""

    components: dict[str, float] = field(default_factory=dict)
    info: dict[str, Any] = field(default_factory=dict)


class Rewards:
    """`constants` are offered to every function by name."""

    def __init__(self, functions: Sequence[Function], weights: Sequence[float], constants: Mapping[str, Any]) -> None:
        self._constants = constants
        self._functions: dict[str, Function] = {}
        for function in functions:
            namesakes = sum(other.label == function.label for other in self._functions.values())
            self._functions[f"{function.label}_{namesakes + 1}" if namesakes else function.label] = function
        self._weights = dict(zip(self._functions, weights, strict=True))
        self._for_groups = [
            name for name, function in self._functions.items() if function.parameters.keys() & _OF_A_GROUP
        ]

    @property
    def scores_groups(self) -> bool:
        return bool(self._for_groups)

    def check(self, columns: Collection[str]) -> None:
        plurals = [plural for name, plural in _VERL_PLURALS.items() if name in columns]
        for name, function in self._functions.items():
            if name in self._for_groups:
                own = [*_OF_A_GROUP, "messages", *plurals, *_FOR_TRL]
            elif function.takes_any and not function.parameters.keys() & _OF_AN_EPISODE:
                raise InputError(f"{function.title} should name completion, or completions to score a whole group")
            else:
                own = list(_OF_AN_EPISODE)
            function.check(dict.fromkeys([*own, *columns, "step", *self._constants]))
        for name in self._constants:
            if not any(function.takes(name) for function in self._functions.values()):
                raise InputError(f"reward_kwargs.{name}: no reward has a parameter of that name")

    async def of_episode(self, case: Case, progress: Progress) -> Outcome:
        own = {"completion": case.completion, "solution_str": case.completion, "prompt": case.prompt, "row": case.row}
        scores = _Scores()
        for name, function in self._functions.items():
            if name not in self._for_groups:
                offered = {"step": progress.step, **case.columns, **self._constants, **own, "messages": case.messages}
                self._note(scores, name, await _called(function, offered))
        return self._outcome(scores)

    async def of_group(
        self, cases: Sequence[Case], so_far: Sequence[Outcome], progress: Progress
    ) -> list[Outcome | None]:
        """`so_far` is what `of_episode` gave. An episode to which no reward applies has no score."""
        members = [_Scores(dict(outcome.components), dict(outcome.info)) for outcome in so_far]
        for name in self._for_groups:
            function = self._functions[name]
            results = await _called(function, self._offered_to_group(cases, members, progress))
            results = results.tolist() if hasattr(results, "tolist") else results
            if not isinstance(results, list | tuple) or len(results) != len(cases):
                raise EnvFault(f"{function.title} should return {len(cases)} scores, one for each, not {results!r:.80}")
            for scores, result in zip(members, results, strict=True):
                if result is not None:
                    self._note(scores, name, result)
        return [self._outcome(member) if member.components.keys() & self._functions else None for member in members]

    def _offered_to_group(
        self, cases: Sequence[Case], members: Sequence[_Scores], progress: Progress
    ) -> dict[str, Any]:
        def log_extra(column: str, values: Sequence[Any]) -> None:
            for scores, value in zip(members, values, strict=False):
                scores.info[column] = bounded(value)

        def log_metric(name: str, value: float) -> None:
            for scores in members:
                self._note_extra(scores, "logged", name, value)

        columns = {name: [case.columns[name] for case in cases] for name in cases[0].columns}
        finished = progress.step if progress.evaluating else max(progress.step - 1, 0)
        return {
            "step": progress.step,
            **{plural: columns[name] for name, plural in _VERL_PLURALS.items() if name in columns},
            **columns,
            **self._constants,
            # As in TRL, a completion has the form of its prompt: text, or messages.
            "completions": [
                case.completion if isinstance(case.prompt, str) else case.messages[len(case.asked) :] for case in cases
            ],
            "prompts": [case.prompt for case in cases],
            "completion_ids": [list(case.token_ids) for case in cases],
            "solution_strs": [case.completion for case in cases],
            "messages": [case.messages for case in cases],
            "rows": [case.row for case in cases],
            "trainer_state": SimpleNamespace(global_step=finished, max_steps=progress.steps),
            "log_extra": log_extra,
            "log_metric": log_metric,
        }

    def _note(self, scores: _Scores, name: str, result: Any) -> None:
        extras = dict(result) if isinstance(result, Mapping) else {"score": result}
        if (score := finite_number(extras.pop("score", None))) is None:
            wanted = "a finite number, or a mapping with one under 'score'"
            raise EnvFault(f"{self._functions[name].title} should return {wanted}, not {result!r:.80}")
        scores.components[name] = score
        for key, value in extras.items():
            self._note_extra(scores, name, str(key), value)

    def _note_extra(self, scores: _Scores, source: str, key: str, value: Any) -> None:
        if key in self._functions or key in scores.components:
            key = f"{source}.{key}"
        if (number := finite_number(value)) is None:
            scores.info[key] = bounded(value)
        else:
            scores.components[key] = number

    def _outcome(self, scores: _Scores) -> Outcome:
        """Success is what a function says under `success` or `acc`; or else a score of 1 from the first function."""
        components = scores.components
        reward = sum(weight * components.get(name, 0.0) for name, weight in self._weights.items())
        graders = [name for name, function in self._functions.items() if getattr(function.target, "grades", True)]
        verdict = next((components[name] for name in (*_VERDICTS, *graders) if name in components), 0.0)
        return Outcome(Observation(""), reward, True, verdict >= 1, info=scores.info, components=components)


async def _called(function: Function, offered: Mapping[str, Any]) -> Any:
    try:
        return await call(function, offered)
    except EnvFault:
        raise
    except Exception as error:
        raise EnvFault(f"{function.title} raised {describe(error)}") from error
