"""OpenAI's chat API for any client of `rollmesh serve`. Like the EnvProxy's API, it runs in the command's process."""

import secrets
from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.types import ASGIApp

from rollmesh.config import Task
from rollmesh.config.schema import MIN_TEMPERATURE
from rollmesh.errors import Fault, RunError
from rollmesh.rollout.chat import Chat, Sampler
from rollmesh.rollout.conversation import Conversation
from rollmesh.rollout.render import Renderer
from rollmesh.types import BASE_VERSION, GroupSpec, Observation
from rollmesh.web.openai.app import make_app
from rollmesh.web.openai.request import ChatRequest
from rollmesh.web.openai.response import Answer, too_long
from rollmesh.web.server import Access, Refusal

_CHARACTERS_A_TOKEN = 32  # more than any text averages
_DEFAULTS = Task(env="none")


def chat_app(
    sampler: Sampler, renderer: Renderer, access: Access, in_the_way: Callable[[], Awaitable[list[str]]]
) -> ASGIApp:
    """Nothing is kept between requests. `in_the_way` names the commands that use the Policy with other weights."""
    model, limits = renderer.model, _DEFAULTS.limits

    async def complete(request: ChatRequest, _: Request) -> Answer:
        # Both would hold up every other client, only to be found too long.
        if sum(len(said.content) for said in request.messages) > _CHARACTERS_A_TOKEN * model.context:
            return too_long()
        if sum(len(said.images) for said in request.messages) > limits.images:
            raise Refusal(400, "invalid_request", f"a request may hold {limits.images} images at most")
        temperature = 1.0 if request.temperature is None else request.temperature
        seed = secrets.randbits(31) if request.seed is None else request.seed
        spec = GroupSpec("", 0, seed, 1, model.context, temperature if temperature >= MIN_TEMPERATURE else 0.0)
        try:
            if others := await in_the_way():  # each request would swap their weights out and in again
                raise Refusal(503, "policy_in_use", f"the Policy holds the weights of {others[0]}")
            chat = Chat(sampler, renderer, spec, 0, BASE_VERSION)
            return await Conversation(_DEFAULTS, chat).reply(Observation("", request=request))
        except (Fault, RunError) as error:
            raise Refusal(503, "policy_failed", str(error)) from None

    return make_app(complete, model.name, access)
