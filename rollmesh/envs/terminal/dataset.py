"""Makes SETA's table from task folders on disk, on the hub or in git."""

import asyncio
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from rollmesh.data.sources import HUB_TIMEOUT
from rollmesh.envs.terminal import files
from rollmesh.envs.terminal.catalogue import locate, survey
from rollmesh.envs.terminal.engine import Engine
from rollmesh.envs.terminal.env import Terminal
from rollmesh.envs.terminal.samples import SAMPLES
from rollmesh.envs.terminal.settings import Settings
from rollmesh.envs.terminal.solution import solution_of, solved
from rollmesh.envs.terminal.task import TerminalTask
from rollmesh.errors import EnvFault, InputError
from rollmesh.types import Outcome
from rollmesh.utils.redaction import describe

GIT_SECONDS = 1800
_GIT = re.compile(r"(https?|ssh|git|file)://.+|\w[\w.-]*@[\w.-]+:.+")
_HUB = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def convert(
    settings: Settings, out: Path | None, revision: str | None, subdir: str, verify: int, say: Callable[[str], None]
) -> None:
    """`settings.path` is the source. `verify` is the number of solutions to run at once; 0 runs none."""
    source = settings.path
    local = os.path.exists(os.path.expanduser(source))
    if revision and (local or source in SAMPLES):
        raise InputError("--revision is for the hub and git")
    name = re.split("[/:]", source.rstrip("/"))[-1].removesuffix(".git")
    if local and not locate(source).is_dir():
        raise InputError(f"{source} is not a folder")
    home = locate(source) if local else out.with_suffix(".tasks") if out else Path("dataset", name)
    out = (out or home.with_name(f"{home.name}_convert") / "train.parquet").resolve()
    if os.path.lexists(out):
        raise InputError(f"{out} exists already; remove it, or give another --out")
    if verify:
        asyncio.run(Engine(settings.engine).greet())
    if not local:
        _fetch(source, revision, subdir, home := home.resolve())
    folder = files.within(home, home / subdir, "--subdir")
    found = survey(settings.model_copy(update={"path": str(folder)}))
    for skipped, reason in found.skipped.items():
        say(f"skipped {skipped}: {reason}")
    tasks = asyncio.run(_verified(found.tasks, settings, verify, say)) if verify else found.tasks
    if not tasks:
        raise InputError("no task is left, so no table was written")
    if not folder.is_relative_to(out.parent.parent):  # a table may name nothing further away
        tasks = _copied(tasks, out.with_suffix(".tasks"))
    _write(tasks, out)
    say(f"wrote {len(tasks)} of {len(found.tasks) + len(found.skipped)} tasks to {out}")


async def solve(task: TerminalTask, settings: Settings) -> Outcome:
    """An episode in which the task's own solution takes the agent's place."""
    if not (solution := solution_of(task)):
        raise InputError("it has no solution")
    env = Terminal(settings.model_dump())
    try:
        await env.begin(task)
        assert env.sandbox
        async with solved(env.sandbox, solution, settings):
            return await env.finish()
    finally:
        await env.close()


async def _verified(
    tasks: Sequence[TerminalTask], settings: Settings, at_once: int, say: Callable[[str], None]
) -> list[TerminalTask]:
    turns = asyncio.Semaphore(at_once)

    async def passes(task: TerminalTask) -> bool:
        async with turns:
            try:
                if (outcome := await solve(task, settings)).success:
                    return True
                failed = [name for name, passed in outcome.info["test_results"].items() if not passed]
                reason = f"its own solution scores {outcome.info['score']:g}. "
                reason += f"Failed: {', '.join(failed[:5])}" if failed else outcome.observation.text
            except (InputError, EnvFault) as error:
                await Engine(settings.engine).greet()  # a dead daemon says nothing about the task
                reason = str(error)
            say(f"skipped {task.name}: {' '.join(reason.split())}")
            return False

    return [task for task, good in zip(tasks, await asyncio.gather(*map(passes, tasks)), strict=True) if good]


def _fetch(source: str, revision: str | None, subdir: str, home: Path) -> None:
    if not (source in SAMPLES or _GIT.fullmatch(source) or _HUB.fullmatch(source)):
        raise InputError(f"{source} is neither a folder, a git URL nor a data set's name on the hub (owner/name)")
    if os.path.lexists(home):
        raise InputError(f"{home} exists already; convert that folder, or remove it to fetch again")
    home.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home.parent, prefix=".fetching-") as scratch:
        fetched = Path(scratch, "tasks")
        if source in SAMPLES:
            shutil.copytree(locate(source), fetched)
        elif _GIT.fullmatch(source):
            _from_git(source, revision, fetched)
        else:
            _from_hub(source, revision, subdir, fetched)
        fetched.rename(home)


def _from_git(url: str, revision: str | None, folder: Path) -> None:
    if not shutil.which("git"):
        raise InputError("git is not on PATH: install it (`apt-get install git`)")
    folder.mkdir()
    steps = (
        ["init", "-q"],
        ["fetch", "-q", "--depth=1", "--", url, revision or "HEAD"],
        ["checkout", "-q", "FETCH_HEAD"],
    )
    for step in steps:
        try:
            variables = os.environ | {"GIT_TERMINAL_PROMPT": "0"}
            done = subprocess.run(["git", *step], cwd=folder, env=variables, capture_output=True, timeout=GIT_SECONDS)
        except subprocess.TimeoutExpired:
            raise InputError(f"git did not fetch {url} within {GIT_SECONDS} s") from None
        if done.returncode:
            raise InputError(f"git did not fetch {url}: {done.stderr.decode(errors='replace').strip()[:300]}")


def _from_hub(name: str, revision: str | None, subdir: str, folder: Path) -> None:
    import huggingface_hub as hub

    try:
        commit = hub.dataset_info(name, revision=revision, timeout=HUB_TIMEOUT).sha
        only = [f"{subdir.strip('/')}/*"] if subdir else None
        # Not into the cache, whose files are links that lead out of each task's folder.
        hub.snapshot_download(name, repo_type="dataset", revision=commit, allow_patterns=only, local_dir=folder)
    except Exception as error:
        reason = describe(error).splitlines()[0][:200]
        raise InputError(f"{name} is no folder, and the hub did not give it ({reason})") from None
    folder.mkdir(exist_ok=True)


def _copied(tasks: Sequence[TerminalTask], home: Path) -> list[TerminalTask]:
    if os.path.lexists(home):
        raise InputError(f"{home} exists already; remove it, or give another --out")
    return [replace(task, folder=shutil.copytree(task.folder, home / task.name, symlinks=True)) for task in tasks]


def _write(tasks: Sequence[TerminalTask], out: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    # From the table's own folder where that is possible, so that the two can be moved together.
    root = out.parent if all(task.folder.is_relative_to(out.parent) for task in tasks) else out.parent.parent
    rows = [
        {"task_name": task.name, "instruction": task.instruction, "task_path": str(task.folder.relative_to(root))}
        for task in tasks
    ]
    out.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), partial := out.with_name(f".{out.name}.partial"))
    partial.rename(out)
