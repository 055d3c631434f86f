"""Everything that can be refused before Ray starts, cheapest first."""

import io
from dataclasses import dataclass, field, replace

import numpy as np

from rollmesh.algorithms import registry
from rollmesh.config import Config, Task, load_config
from rollmesh.config.schema import Machine
from rollmesh.data.stamps import Stamps, stamps_of
from rollmesh.driver.callbacks import Callbacks
from rollmesh.driver.demonstrations import Demonstrations
from rollmesh.driver.lineage import Origin, read_lineage
from rollmesh.driver.prompt_lengths import limit_prompts
from rollmesh.engines import as_sampled, vllm_build
from rollmesh.errors import InputError
from rollmesh.harness.registry import data_files, find_env, machines_of, reads_calls, row_ids, size_of, with_turn_limit
from rollmesh.harness.tagged_actions import Agent
from rollmesh.models.chat_template import template_to_imitate
from rollmesh.models.info import ModelInfo, check_models, inspect_model, stand_in_model
from rollmesh.rollout.history import opening_messages
from rollmesh.rollout.openai_client import OpenAIClient
from rollmesh.rollout.pass_rates import locate, read_pass_rates
from rollmesh.rollout.render import Renderer
from rollmesh.rollout.schedule import Schedule
from rollmesh.rollout.split import keys_of
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.s3.client import shown
from rollmesh.types import Observation, ResetResult
from rollmesh.utils.console import Console
from rollmesh.utils.shutdown import run_to_end


@dataclass(frozen=True)
class Findings:
    """With a `server`, the model is a stand-in that only bears its name.

    `tasks` are those that are played, with their environments' own limits and with absolute paths. `data` has
    their files as they were read.
    """

    model: ModelInfo
    schedule: Schedule
    machines: dict[str, list[Machine]]
    server: OpenAIClient | None = None
    tasks: dict[str, Task] = field(default_factory=dict)
    data: dict[str, Stamps] = field(default_factory=dict)

    def applied_to(self, config: Config) -> Config:
        """The config to run and to store."""
        return config.model_copy(update={"tasks": config.tasks | self.tasks})


def run_preflight(
    config: Config, training: bool, console: Console | None = None, origin: Origin | None = None
) -> Findings:
    """`origin` is the run that the weights come from, whose training rows are not evaluated."""
    console = console or Console(io.StringIO())
    evaluated = config.data.eval if config.eval.every or config.demos else []  # no demonstration may be of their rows
    entries = [*config.data.train, *evaluated] if training else config.data.eval
    if not entries:
        raise InputError("data.eval: lists no task")
    if training:
        Callbacks(config.run.callbacks)
        registry.check(config)
    tasks = {entry.task: config.tasks[entry.task] for entry in entries}
    resolved = {name: with_turn_limit(name, task) for name, task in tasks.items()}
    sizes = {name: size_of(name, task) for name, task in tasks.items()}
    data = {name: stamps_of(data_files(name, task)) for name, task in tasks.items()}
    keys = {name: _row_keys(name, tasks[name], size) for name, size in sizes.items() if size}
    schedule = Schedule(config, sizes, keys, read_lineage(origin, tasks, keys))
    for note in schedule.splits.notes:
        console.warn(note)
    schedule.check(training)
    for name in (entry.task for entry in config.data.train if training and config.tasks[entry.task].select):
        resolved[name] = _select_rows(name, resolved[name], schedule, console)
    machines = {name: machines_of(name, task) for name, task in tasks.items()}
    for name, task in tasks.items():  # reading the config imports no class, and so missed this one's layer
        unseen = issubclass(find_env(task.env), Agent) and not (task.has_agent or task.max_tokens)
        if unseen and config.rollout.max_tokens == load_config().rollout.max_tokens:
            console.warn(f"task {name} asks for thoughts and an answer, which its max_tokens may cut off; raise that")
    if config.engine.url:
        for name in (name for name, task in tasks.items() if task.max_prompt_tokens):
            console.warn(f"a server's tokens cannot be counted here, so task {name} also plays its long prompts")
        server = _meet_server(config, config.engine.url, console)
        model = replace(stand_in_model(config.model), name=server.model)
        return Findings(model, schedule, machines, server, resolved, data)
    if not config.engine.attach:
        check_engine(config)

    model = stand_in_model(config.model) if config.dry_run else as_sampled(config.engine, inspect_model(config.model))
    if (config.model.max_context or 0) > model.context:
        console.warn(f"model.max_context is {config.model.max_context}, but {model.name} takes {model.context} at most")
    if training and not config.dry_run:
        model = replace(check_models(config, model), trained=True)
    model = model.shown_by(tasks.values())
    with_tools = [name for name, task in tasks.items() if reads_calls(name, task)]
    agents = [name for name, task in tasks.items() if find_env(task.env).prompts_itself]
    if config.dry_run and (with_tools or agents):
        model = replace(model, imitates=template_to_imitate(config.model, console.warn))
    renderer = Renderer(model)
    try:
        if with_tools or agents:
            renderer.check_tools()
    except InputError as error:
        if with_tools:
            raise InputError(f"task {with_tools[0]} has tools, but {error}") from None
        console.warn(f"a request of task {agents[0]} that has tools will be refused: {error}")
    for name, task in tasks.items():
        # The environment's own text is not known before a reset, so this is a lower bound.
        length = len(
            renderer.render(opening_messages(ResetResult(Observation(""), task.system_prompt)), task.reply_prefix)
        )
        if length >= model.context:
            raise InputError(
                f"the prompt of task {name} takes {length} tokens before any observation, and the context holds "
                f"{model.context}; shorten it or raise model.max_context"
            )
        if task.max_prompt_tokens and machines[name]:
            raise InputError(f"tasks.{name}.max_prompt_tokens would reset a machine for every row; leave it out")
        if task.max_prompt_tokens and not config.dry_run:  # whose tokens are bytes
            limit_prompts(name, task, schedule, renderer, console.say)
            schedule.check(training)
    if training and config.demos:
        demos = Demonstrations(config, schedule, renderer, console)
        schedule.imitate(demos, demos.digest)
    return Findings(model, schedule, machines, tasks=resolved, data=data)


def check_engine(config: Config) -> None:
    if config.engine.name == "vllm" and not vllm_build():
        raise InputError("engine.name=vllm, but vLLM is not installed; on a GPU machine, install rollmesh's vllm extra")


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


def _row_keys(name: str, task: Task, size: int) -> np.ndarray:
    ids = row_ids(name, task)
    keys = np.arange(size) if ids is None else keys_of(ids)
    if len(keys) != size:
        raise InputError(f"task {name}: row_ids() gives {len(keys):,} ids for {size:,} rows")
    return keys


def _select_rows(name: str, task: Task, schedule: Schedule, console: Console) -> Task:
    """Narrows the schedule. Returns the task as it is stored, which means the same from any folder."""
    select = task.select
    assert select
    file = locate(select.pass_rates)
    rates = read_pass_rates(file, name, task, schedule.sizes[name], console.warn, schedule.keys.get(name))
    rows = schedule.training_rows(name)
    measured, path = [row for row in rows if row in rates], shown(file)
    chosen = [row for row in measured if select.above < rates[row] < select.below]
    between = f"a pass rate above {select.above:g} and below {select.below:g}"
    if not measured:
        raise InputError(f"tasks.{name}.select: {path} has a rate for no training row; evaluate with eval.rows=train")
    if not chosen:
        raise InputError(f"tasks.{name}.select: none of the {len(measured)} training rows in {path} has {between}")
    schedule.select(name, chosen)
    console.say(f"task {name}: training on the {len(chosen)} of {len(rows)} rows that have {between}")
    if unmeasured := len(rows) - len(measured):
        console.warn(f"{path} has no rate for {unmeasured} training row(s) of task {name}, which are left out")
    if not file.is_absolute():
        return task
    return task.model_copy(update={"select": select.model_copy(update={"pass_rates": path})})


def _meet_server(config: Config, url: str, console: Console) -> OpenAIClient:
    if config.model.chat_template:
        raise InputError("model.chat_template: the server at engine.url applies its own; give the template to it")
    server = OpenAIClient.at(url, config.model.path, config.faults.sample_timeout, config.model.chat_template_kwargs)
    temperature = config.data.eval[0].temperature
    run_to_end(server.meet(config.eval.temperature if temperature is None else temperature))
    if config.model.path not in (server.model, load_config().model.path):
        console.warn(f"the server has no model {config.model.path}; its only model, {server.model}, is evaluated")
    if not server.prefills:  # an environment may bring a prefix of its own, so no task is known to be without
        console.warn(
            "the server cannot continue a reply. Where a task has a reply prefix, the model is asked to begin with it, "
            "and may score differently than with a prefilled reply"
        )
    return server
