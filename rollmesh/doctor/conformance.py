"""Checks an environment against what training assumes of it: for `rollmesh check`, and for a user's own tests."""

import asyncio
import os
import re
import sys
from collections.abc import AsyncIterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollmesh.config import Task
from rollmesh.config.explain import validated
from rollmesh.doctor.child import in_child
from rollmesh.doctor.contract import CHECKS, OTHER_PROCESS, Check, CheckResult, Reference, other_process, run_checks
from rollmesh.doctor.findings import Finding, Verdict
from rollmesh.doctor.player import HANG_REMEDY, Subject
from rollmesh.errors import InputError
from rollmesh.harness.host_lock import HostLock
from rollmesh.harness.registry import find_env, machines_of


def check_env(
    env: type | str,
    config: Mapping[str, Any] | None = None,
    *,
    replies: Sequence[str] = (),
    wait: float = 30,
    **task_keys: Any,
) -> list[Finding]:
    """Raises AssertionError with each failure and its remedy; otherwise returns what was found.

    `env` is a class at the top of a module, or a name as in a task's `env`. `task_keys` are such as `max_turns`.
    """
    __tracebackhide__ = True
    name, folders = (env, []) if isinstance(env, str) else _importable(env)
    task = validated(Task, {"env": name, "config": dict(config or {}), **task_keys})
    subject = subject_for(task_name(name), task, [replies] if isinstance(replies, str) else replies, wait)
    subject = replace(subject, import_path=(*subject.import_path, *folders))

    async def gather() -> list[Finding]:
        return [finding async for finding in examine(subject)]

    with ThreadPoolExecutor(1) as thread:  # the caller may be an async test, with a loop of its own
        findings = thread.submit(asyncio.run, gather()).result()
    if failed := [str(finding) for finding in findings if finding.verdict is Verdict.FAILED]:
        raise AssertionError("\n".join([f"{name} failed {len(failed)} check(s)", *failed]))
    return findings


def task_name(env: str) -> str:
    """For an environment that is checked by itself: `Corridor` for `my_envs:Corridor`."""
    return re.split(r"[:./]", env)[-1] or "env"


def subject_for(name: str, task: Task, replies: Sequence[str], wait: float) -> Subject:
    """On a task with machines, this takes the first, as `play` does."""
    find_env(task.env)
    machine = next(iter(machines_of(name, task)), None)
    return Subject(name, task, machine, tuple(replies), wait, tuple(map(os.path.abspath, sys.path)))


async def examine(subject: Subject) -> AsyncIterator[Finding]:
    """A finding for each check. After one that ends its process, the rest go on in a new one."""
    checks, reference = list(CHECKS), None
    while checks:
        # Fixed, so that a verdict can be repeated; and unlike that of the process which repeats the episodes.
        told = await _run(subject, checks, hash_seed=1)
        reference = next((message for message in told if isinstance(message, Reference)), reference)
        for finding, final in _results(subject, told)[: len(checks)]:
            yield finding
            essential = checks.pop(0).essential
            if final or (essential and finding.verdict is Verdict.FAILED):
                names = ", ".join([*(check.name for check in checks), OTHER_PROCESS])
                yield Finding(Verdict.SKIPPED, f"{subject.name}: {names}", "the failure above comes first")
                return
    if reference:
        yield _results(subject, await _run(subject, [other_process(reference)], hash_seed=2))[0].finding
    else:
        yield Finding(Verdict.SKIPPED, f"{subject.name}: {OTHER_PROCESS}", "its episodes differ even within one")


async def _run(subject: Subject, checks: Sequence[Check], hash_seed: int) -> list[Any]:
    told = await in_child(subject.name, run_checks, subject, checks, PYTHONHASHSEED=str(hash_seed))
    if subject.machine:
        with suppress(OSError):
            HostLock(subject.machine).view()  # after a fault, the machine's rest starts now
    return told


def _results(subject: Subject, told: Sequence[Any]) -> list[CheckResult]:
    """A bare finding tells of the process's end, which an environment may also bring about with status 0."""
    results = [message for message in told if isinstance(message, CheckResult)]
    ends = [CheckResult(message, message.detail == "interrupted") for message in told if isinstance(message, Finding)]
    return results + ends or [CheckResult(Finding(Verdict.FAILED, subject.name, "it ended its process", HANG_REMEDY))]


def _importable(env: type) -> tuple[str, list[str]]:
    """Its name, and the folder from which another process finds it. pytest may have loaded it by its path alone."""
    file = getattr(sys.modules.get(env.__module__), "__file__", None)
    if not file or env.__module__ == "__main__" or "<locals>" in env.__qualname__:
        raise InputError(f"another process cannot import {env.__qualname__}; define it at the top of a module")
    path = Path(file).absolute()
    depth = env.__module__.count(".") + (path.stem == "__init__")
    return f"{env.__module__}:{env.__qualname__}", [str(folder) for folder in path.parents[depth : depth + 1]]
