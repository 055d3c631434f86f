"""Runs a task's tests in a sandbox that the agent has left, and reads their verdict."""

import asyncio
import json
import math
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field

from rollmesh.envs.terminal import files
from rollmesh.envs.terminal.sandbox import ROOT, Sandbox
from rollmesh.envs.terminal.task import TerminalTask

SHELL_STATE = "/tmp/.rollmesh-shell"
_REWARDS = b"/logs/verifier"
_MAX_LOGS = 2**26
_PASSING = {"PASSED", "SKIPPED", "XFAIL"}
_BANNER = re.compile(r"^=+ short test summary info =+\s*$", re.MULTILINE)
_RESULT = re.compile(
    r"^(PASSED|SKIPPED|XFAIL|FAILED|XPASS|ERROR) (?:\[\d+\] )?(\S[^\[\n]*?(?:\[.*?\])?)(?: - .*)?$", re.M
)
_NO_RUNNER = re.compile(
    r"\b(?:uvx?|pytest): (?:command )?not found|No module named '?pytest\b|(?:error:|\xd7) Failed to (?:fetch|download)"
)
# pytest would load the last two from above /tests.
_CLEAR = "rm -rf /tests /logs/verifier /conftest.py /pytest.ini"


@dataclass(frozen=True)
class Verdict:
    """`score` is None where the tests gave none, and `note` then says how. If `final`, another try is no use.

    `changed` are the tests' files that were different afterwards, which may be their own doing.
    """

    score: float | None
    note: str = ""
    tests: Mapping[str, bool] = field(default_factory=dict)
    final: bool = False
    changed: frozenset[str] = frozenset()


async def run_tests(sandbox: Sandbox, by_summary: bool) -> Verdict:
    task = sandbox.task
    content = await asyncio.to_thread(_tests_of, task)
    # The agent's servers must go on running, so one of its processes may be writing reward files. The tests are given
    # another folder, whose name did not exist until now.
    rewards = _REWARDS.decode()
    if any(isinstance(data, bytes) and _REWARDS in data for _, data in content.values()):
        rewards = f"/.{uuid.uuid4().hex[: len(_REWARDS) - 2]}"
        for name, (mode, data) in content.items():
            content[name] = mode, data.replace(_REWARDS, rewards.encode()) if isinstance(data, bytes) else data
    folders: files.Files = {folder[1:]: (0o777, None) for folder in (_REWARDS.decode(), rewards)}
    cleared = await sandbox.script(ROOT, _CLEAR)
    if cleared.status != 0 or not await sandbox.put(content | folders):
        return Verdict(None, f"The tests could not be put in place. {cleared.text[:200]}".strip())

    restore = f"[ ! -f {SHELL_STATE} ] || . {SHELL_STATE}; " if task.same_shell else ""
    script = "/tests/test.sh" if task.harbor else "/tests/run-tests.sh"
    run = f'{restore}"$1" "$2" </dev/null'
    done = await sandbox.script(task.verifier, run, sandbox.shell, script, seconds=task.test_timeout)
    if done.status is None:
        return Verdict(None, f"The tests did not end within {task.test_timeout:g} s.", final=True)

    shipped = {name: data for name, (_, data) in content.items() if isinstance(data, bytes)}
    found = await sandbox.get("/tests", sum(map(len, shipped.values())) + _MAX_LOGS)
    planted = [name for name in found.keys() - shipped.keys() if name.endswith("/conftest.py") and "/." not in name]
    changed = frozenset([name for name, data in shipped.items() if found.get(name) != data] + planted)
    tests = read_summary(done.text)
    if by_summary:
        score = share_of(tests)
    else:
        written = await sandbox.get(rewards, _MAX_LOGS)
        score = read_reward({name.partition("/")[2]: data for name, data in written.items()})
        if score == 0 and not tests and _NO_RUNNER.search(done.text):
            score = None  # Harbor's stock script writes 0 also when pytest could not be downloaded
    missing = f"The tests gave no {'summary' if by_summary else 'reward'}: {done.text[-600:].strip()}"
    passed = {name: word in _PASSING for name, word in tests.items()}
    return Verdict(score, missing if score is None else "", passed, changed=changed)


def _tests_of(task: TerminalTask) -> files.Files:
    tests = task.folder / "tests"
    content = files.load(tests, "tests") if tests.is_dir() else {}
    content |= {} if task.harbor else files.load(task.folder / "run-tests.sh", "tests/run-tests.sh")
    return content | {"tests": (0o777, None)}  # the verifier's user may want to write there


def read_summary(output: str) -> dict[str, str]:
    """Each test's result, from `pytest -rA`.

    The agent's program can print a summary too, before the real one or after it. So failures count from all of them,
    and where there are any, passes only from the one that has the fewest.
    """
    _, *summaries = _BANNER.split(re.sub(r"\x1b\[[\d;]*m|\r", "", output))
    results = [[(name, word) for word, name in _RESULT.findall(summary)] for summary in summaries]
    failed = {name: word for summary in results for name, word in summary if word not in _PASSING}
    if failed:
        return dict(min(results, key=lambda summary: sum(word in _PASSING for _, word in summary))) | failed
    return dict(results[-1] if results else ())


def share_of(results: Mapping[str, str]) -> float | None:
    """Skipped tests count as passed, as in terminal-bench, but not when no test really did."""
    if not results:
        return None
    return sum(word in _PASSING for word in results.values()) / len(results) if "PASSED" in results.values() else 0.0


def read_reward(written: Mapping[str, bytes]) -> float | None:
    """Of several named rewards, the one called `reward`, or else their mean."""
    try:
        value = json.loads(written["reward.json"]) if "reward.json" in written else float(written["reward.txt"])
        if isinstance(value, dict):
            value = value["reward"] if "reward" in value else sum(value.values()) / len(value)
        return float(value) if math.isfinite(value) else None
    except (KeyError, ValueError, TypeError, ArithmeticError, RecursionError):
        return None
