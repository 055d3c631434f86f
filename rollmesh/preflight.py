"""Everything that can be refused before Ray starts, cheapest first."""

from dataclasses import dataclass

from rollmesh.config import Config
from rollmesh.config.schema import Machine
from rollmesh.engines import vllm_build
from rollmesh.envs.registry import machines_of, size_of, with_turn_limit
from rollmesh.errors import InputError
from rollmesh.models import ModelInfo, inspect_model, stand_in_model
from rollmesh.rollout.episode import opening_messages
from rollmesh.rollout.render import Renderer
from rollmesh.rollout.schedule import Schedule
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.types import Observation, Opening


@dataclass(frozen=True)
class Findings:
    model: ModelInfo
    schedule: Schedule
    machines: dict[str, list[Machine]]


def preflight(config: Config, training: bool) -> Findings:
    """This also gives the tasks in `config` their environments' own turn limits."""
    entries = [*config.data.train, *(config.data.eval if config.eval.every else ())] if training else config.data.eval
    if not entries:
        raise InputError("data.eval: lists no task")
    tasks = {entry.task: config.tasks[entry.task] for entry in entries}
    config.tasks.update({name: with_turn_limit(name, task) for name, task in tasks.items()})
    schedule = Schedule(config, {name: size_of(name, task) for name, task in tasks.items()})
    schedule.check(training)
    machines = {name: machines_of(name, task) for name, task in tasks.items()}
    if config.engine.name == "vllm" and not vllm_build():
        raise InputError("engine.name=vllm, but vLLM is not installed; on a GPU machine, install rollmesh's vllm extra")

    model = stand_in_model(config.model) if config.dry_run else inspect_model(config.model)
    renderer = Renderer(model)
    for name, task in tasks.items():
        # The environment's own text is not known before a reset, so this is a lower bound.
        length = len(renderer.render(opening_messages(Opening(Observation(""), task.system_prompt)), task.reply_prefix))
        if length >= model.context:
            raise InputError(
                f"the prompt of task {name} takes {length} tokens before any observation, and the context holds "
                f"{model.context}; shorten it or raise model.max_context"
            )
    return Findings(model, schedule, machines)


def check_fits(checkpoint: Checkpoint, config: Config) -> None:
    """Refuse to put one model's weights into another."""
    if checkpoint.model is None and not config.dry_run:
        raise InputError(f"{checkpoint.path} is of a dry run, and holds no weights")
    if checkpoint.model != config.model.path and not config.dry_run:
        raise InputError(f"{checkpoint.path} holds weights of {checkpoint.model}; set model.path to that")
    if checkpoint.adapter != config.model.adapter and not config.dry_run:
        settings = checkpoint.adapter.describe() if checkpoint.adapter else "model.lora_rank=0"
        raise InputError(
            f"{checkpoint.path} was trained with {settings}; set that, or export it and give the folder as model.path"
        )
