"""What training assumes of an environment, one check each. All of this runs in a child process."""

import asyncio
import gc
import itertools
import operator
import sys
import threading
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

import psutil

from rollmesh.doctor.child import Parent
from rollmesh.doctor.findings import Finding, Verdict
from rollmesh.doctor.player import CheckRunner, Defect, NoMachine, Subject, Transcript
from rollmesh.doctor.tasks import IDLE_REMEDY
from rollmesh.errors import InputError
from rollmesh.types import FIRST_EVAL_SEED

T = TypeVar("T")
MAX_STALL_SECONDS = 0.25
ODD_REPLIES = {
    "an empty reply": "",
    "white space": " \n\t ",
    "garbage": "}{0} %s ${x} ')\"]\\ <answer></answer> <think> -- ;",
    "control characters": "a\x00b\x1b[0m\r",
    "a negative number": "-1",
    "a digit that is no number": "\u00b2",
    "a number of 5,000 digits": "9" * 5000,
    "non-ASCII text": "Stra\u00dfe \u0130 \u5317 \u05d0 \U0001f600 \ufffd",
    "a reply of 200,000 characters": "word " * 40_000,
}


class Passed(NamedTuple):
    """What a check that found no defect has to say."""

    detail: str
    verdict: Verdict = Verdict.OK
    remedy: str = ""


class CheckResult(NamedTuple):
    """With `final`, the checks that are left would tell nothing more."""

    finding: Finding
    final: bool = False


@dataclass(frozen=True)
class Reference:
    """Episodes by seed, for another process to repeat."""

    size: int | None
    transcripts: Mapping[int, Transcript]


@dataclass(frozen=True)
class Check:
    """If an `essential` one fails, the others would only repeat its finding."""

    name: str
    run: Callable[[CheckRunner], Awaitable[Passed]]
    remedy: str
    essential: bool = False


async def run_checks(parent: Parent, subject: Subject, checks: Sequence[Check]) -> None:
    """Tells a `CheckResult` for each, but ends early after a fault on a machine."""
    sys.path[:] = dict.fromkeys([*subject.import_path, *sys.path])
    runner = CheckRunner(parent, subject)
    for check in checks:
        what = runner.what = f"{subject.name}: {check.name}"
        runner.begin(subject.task.timeouts.reset)
        try:
            passed = await check.run(runner)
            result = CheckResult(Finding(passed.verdict, what, passed.detail, passed.remedy))
        except Defect as defect:
            finding = Finding(Verdict.FAILED, what, str(defect), defect.remedy or check.remedy)
            result = CheckResult(finding, isinstance(defect, NoMachine) or check.essential)
        except InputError as error:
            remedy = "size() and turn_limit() should give None or a whole number from 1 up. Check the task's `config`."
            result = CheckResult(Finding(Verdict.FAILED, what, str(error).partition(": ")[2], remedy), final=True)
        parent.tell(result)
        if result.final or runner.fenced:
            break


async def _types(runner: CheckRunner) -> Passed:
    played = await runner.play(runner.seeds[0])
    tools = played.opening.tools
    if not (tools is None or (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools))):
        raise Defect(f"tools() gave {tools!r:.80}", "Give None, or a list of JSON schemas as dicts.")
    return Passed(f"an episode of {len(played.steps)} step(s) gave what `Env` describes")


async def _size(runner: CheckRunner) -> Passed:
    if runner.size is None:
        seeds, what = [FIRST_EVAL_SEED - 1, 2**31 - 1], "there is no size(), so any seed below 2^31 may come"
    else:
        seeds, what = sorted({runner.size // 2, runner.size - 1}), f"size() is {runner.size}"
    for seed in seeds:
        await _saying(f"{what}, but on seed {seed}", runner.play(seed))
    return Passed(f"{what}; seed {seeds[-1]} plays")


async def _rewards(runner: CheckRunner) -> Passed:
    episodes = [await _saying(f"on seed {seed}", runner.play(seed)) for seed in runner.seeds]
    totals = [sum(outcome.reward for outcome in played.outcomes) for played in episodes]
    detail = f"finite; {len(totals)} episode(s) scored from {min(totals):g} to {max(totals):g}"
    if any(step.valid for played in episodes for step in played.steps):
        return Passed(detail)
    return Passed(f"{detail}, but no reply was valid", Verdict.NOTE, "Give real actions with --reply, to check more.")


async def _same_seed(runner: CheckRunner) -> Passed:
    first = {seed: await _transcript(runner, seed) for seed in runner.seeds}
    await _repeat(runner, first, "played again")
    runner.parent.tell(Reference(runner.size, first))
    return Passed(f"{len(first)} episode(s) came out the same twice")


async def _other_process(reference: Reference, runner: CheckRunner) -> Passed:
    if runner.size != reference.size:
        raise Defect(f"size() is {reference.size} in one process and {runner.size} in another")
    await _repeat(runner, reference.transcripts, "in another process")
    return Passed("the same episodes came out there")


async def _different_seeds(runner: CheckRunner) -> Passed:
    if runner.size == 1:
        return Passed("there is one row", Verdict.SKIPPED)
    first = (await runner.play(0)).transcript()
    # Some from afar too, since neighbouring rows may well start alike.
    others = {*runner.seeds[1:], *((runner.size or FIRST_EVAL_SEED) * part // 7 for part in range(1, 7))} - {0}
    for seed in sorted(others)[:: 4 if runner.machine else 1]:
        if (await runner.play(seed)).transcript() != first:
            return Passed(f"seeds 0 and {seed} give different episodes")
    raise Defect("every seed that was tried gave the same episode, so evaluation would repeat training")


async def _odd_replies(runner: CheckRunner) -> Passed:
    failures: list[tuple[str, Defect]] = []
    for kind, text in ODD_REPLIES.items():
        try:
            for as_answers in (True, False) if runner.layered else (False,):
                await runner.play(0, [text] * (1 if runner.machine else 2), as_answers)
        except NoMachine:
            raise
        except Defect as defect:
            failures.append((kind, defect))
            if runner.fenced:
                break
    if failures:
        (kind, first), others = failures[0], ", ".join(kind for kind, _ in failures[1:])
        raise Defect(f"given {kind}, {first!s:.400}" + (f"; also given {others}" if others else ""), first.remedy)
    return Passed(f"{len(ODD_REPLIES)} kinds, from empty to huge, caused no fault")


async def _finish(runner: CheckRunner) -> Passed:
    idle = (await _saying("before any step", runner.play(0, []))).final
    if idle and (idle.reward > 0 or idle.success):
        detail = f"an episode without a step scored {idle.reward:g}" + ", as a success" * idle.success
        raise Defect(detail, IDLE_REMEDY)
    played = await runner.play(0)
    if played.final and played.final.reward and played.final.reward == sum(step.reward for step in played.steps):
        detail = f"finish() gave {played.final.reward:g}, as the steps had, and the two are added"
        return Passed(detail, Verdict.NOTE, "Unless you mean that, give each reward once.")
    return Passed("it works before any step, and pays nothing then")


async def _close(runner: CheckRunner) -> Passed:
    async def unstarted() -> None:
        async with runner.environment() as env:
            await env.construct()

    await _saying("without a reset", unstarted())
    counts = []
    for _ in range(4):  # what the first episode leaves may be a cache or a client that all share
        await runner.play(0)
        await asyncio.sleep(0.03)  # for what has been told to end
        gc.collect()
        counts.append(_resources())
    for kind in counts[0]:
        if all(before[kind] < after[kind] for before, after in itertools.pairwise(counts)):
            remedy = "End in close() whatever reset() and step() start. A run plays many episodes in one process."
            raise Defect(f"each episode leaves more {kind} behind: {[count[kind] for count in counts]}", remedy)
    return Passed("it works without a reset, and episodes leave nothing open")


async def _instances(runner: CheckRunner) -> Passed:
    if _alone(runner) or runner.task.max_concurrent == 1:
        return Passed("its episodes never share a process at the same time", Verdict.SKIPPED)
    seeds = [0, runner.seeds[-1]]
    alone = [await _transcript(runner, seed) for seed in seeds]
    if alone != [await _transcript(runner, seed) for seed in seeds]:
        return Passed("its episodes differ even when they are played alone", Verdict.SKIPPED)
    limits = runner.task.timeouts
    runner.least_limit = max(limits.reset, limits.step, limits.finish, limits.close)
    together = await asyncio.gather(*(_transcript(runner, seed) for seed in seeds), return_exceptions=True)
    runner.least_limit = 0
    for seed, expected, seen in zip(seeds, alone, together, strict=True):
        if isinstance(seen, BaseException):
            raise Defect(f"beside another episode, {seen}")
        _compare(expected, seen, f"seed {seed}, beside another episode")
    return Passed("two episodes at once came out as each does alone")


async def _event_loop(runner: CheckRunner) -> Passed:
    if _alone(runner):
        return Passed("each episode has a process of its own, and may block it", Verdict.SKIPPED)
    stalls = (await runner.play(0)).stalls
    for _ in range(2):  # the least of three, so that neither a first load nor a busy host counts
        if max(stalls.values()) > MAX_STALL_SECONDS:
            again = (await runner.play(0)).stalls
            stalls = {method: min(stall, again.get(method, 0)) for method, stall in stalls.items()}
    if stalls[worst := max(stalls, key=stalls.__getitem__)] > MAX_STALL_SECONDS:
        advice = "so a run on Ray gives it more processes; `await asyncio.to_thread(work)` needs less memory"
        return Passed(f"{worst} blocks its process for {stalls[worst]:.2f} s, {advice}", Verdict.NOTE)
    return Passed(f"no call blocked it for {MAX_STALL_SECONDS:g} s")


def _alone(runner: CheckRunner) -> bool:
    return bool(runner.machine) or runner.task.isolated


async def _transcript(runner: CheckRunner, seed: int) -> Transcript:
    return (await runner.play(seed)).transcript(images=not runner.machine)  # a real screen shows a clock


async def _repeat(runner: CheckRunner, transcripts: Mapping[int, Transcript], how: str) -> None:
    for seed in reversed(list(transcripts)):  # in another order, which must not matter
        _compare(transcripts[seed], await _transcript(runner, seed), f"seed {seed}, {how}")


def _compare(expected: Transcript, seen: Transcript, when: str) -> None:
    for label in expected | seen:
        if (one := expected.get(label, "nothing")) != (other := seen.get(label, "nothing")):
            alike = sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))
            start = max(0, alike - 30)
            raise Defect(f"{when}: {label} went from {one[start:]:.80} to {other[start:]:.80}")


async def _saying(when: str, work: Awaitable[T]) -> T:
    try:
        return await work
    except Defect as defect:
        raise type(defect)(f"{when}, {defect}", defect.remedy) from None


def _resources() -> dict[str, int]:
    process = psutil.Process()
    return {
        "child processes": len(process.children(recursive=True)),
        "threads": threading.active_count(),
        "asyncio tasks": len(asyncio.all_tasks()),
        "open files and sockets": process.num_fds(),
    }


CHECKS = (
    Check(
        "types",
        _types,
        "reset() should give an Observation, step() an Outcome, finish() an Outcome or None.",
        essential=True,
    ),
    Check("size", _size, "Rows go from 0 to size() - 1. If only some seeds work, size() should say how many."),
    Check("rewards", _rewards, "Fix that error: a run would drop these episodes."),
    Check(
        "same seed",
        _same_seed,
        "Draw everything from a random.Random(seed) made in reset(), and keep nothing from earlier episodes. The "
        "episodes of a group are compared with each other, so they must start alike.",
    ),
    Check(
        "different seeds",
        _different_seeds,
        "Choose the episode by the seed. If it is hidden until a valid action, give one with --reply. If there is "
        "only one episode, let size() give 1.",
    ),
    Check("odd replies", _odd_replies, "A model can say anything. Answer what is no action with valid=False."),
    Check("finish", _finish, "finish() also follows a limit, at any turn. Give None if there is nothing to score."),
    Check("close", _close, "close() also follows a reset() that failed. Set in __init__ whatever close() reads."),
    Check(
        "instances",
        _instances,
        "Keep an episode's state on self: not on the class, in a global or in the `random` module. Or set the task's "
        "`isolated: true`.",
    ),
    Check(
        "event loop",
        _event_loop,
        "Await slow work, as in `await asyncio.to_thread(work)`. Or set the task's `isolated: true`.",
    ),
)
OTHER_PROCESS = "another process"


def other_process(reference: Reference) -> Check:
    remedy = "hash() of text, id() and the order of a set differ between processes. Use sorted() and hashlib."
    return Check(OTHER_PROCESS, partial(_other_process, reference), remedy)
