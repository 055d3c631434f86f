"""Finds the rows whose first prompt is longer than their task allows, by resetting the environment on each."""

from collections.abc import Callable

from rollmesh.config import Task
from rollmesh.errors import Fault, InputError
from rollmesh.harness.guard import GuardedEnv
from rollmesh.rollout.history import next_messages, opening_prefix
from rollmesh.rollout.render import Renderer
from rollmesh.rollout.schedule import Schedule
from rollmesh.utils.shutdown import on_lasting_loop


def limit_prompts(name: str, task: Task, schedule: Schedule, renderer: Renderer, say: Callable[[str], None]) -> None:
    """Refuse such rows, or take them out of the schedule, as `long_prompts` says."""
    size, limit = schedule.sizes[name], task.max_prompt_tokens
    assert limit
    if size is None:
        raise InputError(f"tasks.{name}.max_prompt_tokens is for a data set, whose rows can be gone through")
    say(f"task {name}: measuring {size:,} prompts")
    long = on_lasting_loop(_longer(name, task, size, renderer, limit))
    if not long:
        return
    found = f"{len(long):,} of {size:,} prompts have more than {limit:,} tokens (max_prompt_tokens)"
    if task.long_prompts == "error" or len(long) == size:
        remedy = "" if len(long) == size else f", or leave such rows out with tasks.{name}.long_prompts=skip"
        raise InputError(f"task {name}: {found}, such as item {long[0]}. None is ever cut: raise the limit{remedy}")
    schedule.leave_out(name, long)
    say(f"task {name}: {found}, and are left out")


async def _longer(name: str, task: Task, size: int, renderer: Renderer, limit: int) -> list[int]:
    long = []
    for item in range(size):
        env = GuardedEnv(task)
        try:
            try:
                opening = await env.reset(item)
            finally:
                await env.close()
        except Fault as fault:
            raise InputError(f"task {name}: the prompt of item {item} cannot be measured: {fault}") from None
        messages, tools = next_messages(task, opening, [], opening.observation, renderer.takes_tools)
        context = renderer.render(messages, opening_prefix(task, opening), tools)
        if renderer.length(context, [image for message in messages for image in message.images if image]) > limit:
            long.append(item)
    return long
