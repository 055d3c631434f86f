"""The plan as `doctor` and `train` make it. Its caller need not import torch."""

import os
import pickle
import subprocess
import sys
from dataclasses import replace
from typing import Any

from rollmesh.config import Config
from rollmesh.engines import vllm_build
from rollmesh.errors import InputError, RunError
from rollmesh.learner.settings import LearnerSettings
from rollmesh.models.info import ModelInfo
from rollmesh.sizing.hardware import Hardware
from rollmesh.sizing.job import Job
from rollmesh.sizing.report import Report
from rollmesh.utils.console import Console

COUNTING_SECONDS = 600
_CHILD = """
import os, pickle, pkgutil, sys
answer = os.fdopen(os.dup(1), "wb")
os.dup2(2, 1)
name, arguments = pickle.load(sys.stdin.buffer)
pickle.dump(pkgutil.resolve_name(name)(*arguments), answer)
answer.close()
os._exit(0)
"""


def check_memory(job: Job, hardware: Hardware) -> Report:
    return in_own_process("rollmesh.sizing.assess:assess", job, hardware)


def fitted_settings(
    config: Config, model: ModelInfo, placement: str, hardware: Hardware | None, console: Console
) -> LearnerSettings:
    """The learner's settings, with a token budget. Only a run that could make no update at all is refused."""
    settings = LearnerSettings.of(config)
    if not hardware:
        return settings
    job = Job.of(config, model, placement)
    if placement == "local" and vllm_build() != "cuda":
        job = job.changed({"engine.name": "transformers"})
    try:
        report = check_memory(job, hardware)
    except RunError as error:
        console.warn(str(error))
        return settings
    if report.hopeless:
        raise InputError(f"on {hardware.describe()}: {report.verdict}\n{report.remedy}")
    if report.remedy:
        console.warn(f"at its longest episode, of {job.model.context:,} tokens: {report.verdict}\n{report.remedy}")
    console.say(f"memory checked on {hardware.describe()}; learner.token_budget is {report.budget}")
    return replace(settings, learner=settings.learner.model_copy(update={"token_budget": report.budget}))


def in_own_process(function: str, *arguments: Any) -> Any:
    """Counting joins a process group of its own, and must not touch a GPU."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    command, task = [sys.executable, "-P", "-c", _CHILD], pickle.dumps((function, arguments))
    try:
        done = subprocess.run(command, input=task, env=variables, capture_output=True, timeout=COUNTING_SECONDS)
    except subprocess.TimeoutExpired:
        raise RunError(f"this model's memory could not be counted within {COUNTING_SECONDS} s") from None
    if done.returncode:
        reason = (done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"])[-1]
        raise RunError(f"this model's memory could not be counted: {reason[:300]}")
    return pickle.loads(done.stdout)
