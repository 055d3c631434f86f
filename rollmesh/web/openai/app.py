"""The routes of the chat API: one app for `rollmesh serve`, and one for each episode of a user's own agent."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from rollmesh.web.middleware import AuthAndSizeMiddleware, Json
from rollmesh.web.openai.request import ChatRequest, parse_request
from rollmesh.web.openai.response import Answer, events, refused
from rollmesh.web.openai.responses import as_response, response_events
from rollmesh.web.openai.responses_request import parse_responses_request
from rollmesh.web.server import Access, Refusal

MAX_BODY_BYTES = 2**27  # every request repeats the images of its conversation

Complete = Callable[[ChatRequest, Request], Awaitable[Answer]]
"""It may raise `Refusal`, and is cancelled if the client leaves."""


def make_app(
    complete: Complete,
    model: str,
    access: Access,
    root: str = "",
    on_refusal: Callable[[Refusal], None] | None = None,
    keep_alive: bool = True,
) -> ASGIApp:
    """The routes lie under `root`/v1. `on_refusal` hears of the refusals that are no `Answer`.

    An episode must not `keep_alive`. The Agents SDK has one pool of connections for the whole process, and one that an
    episode leaves there belongs to its closed event loop, so it fails another episode's request.
    """
    closing = {} if keep_alive else {"Connection": "close"}
    card = {"id": model, "object": "model", "created": 0, "owned_by": "rollmesh"}

    def problem(refusal: Refusal, headers: Mapping[str, str] | None = None) -> Response:
        if on_refusal:
            on_refusal(refusal)
        return Json(refused(refusal).body, refusal.status, {**closing, **(headers or {})})

    async def failed(_: Request, error: Any) -> Response:
        if isinstance(error, HTTPException):
            detail = f"{error.detail}; this server has POST /v1/chat/completions and /v1/responses, and GET /v1/models"
            return problem(Refusal(error.status_code, "unknown_url", detail), error.headers)
        return problem(error)

    async def models(http: Request) -> Response:
        return Json(card if http.path_params else {"object": "list", "data": [card]}, headers=closing)

    async def completions(http: Request) -> Response:
        request = parse_request(await http.body())
        return await respond(request, http, lambda body: body, lambda body: events(request, body))

    async def responses(http: Request) -> Response:
        request = parse_responses_request(await http.body())
        return await respond(request, http, lambda body: as_response(request, body), response_events)

    async def respond(
        request: ChatRequest, http: Request, put: Callable[[Any], Any], stream: Callable[[Any], Iterable[str]]
    ) -> Response:
        """`put` gives a chat completion the route's own shape, and `stream` makes events of that."""
        request = request.model_copy(update={"model": model})
        answering = asyncio.ensure_future(complete(request, http))
        leaving = asyncio.ensure_future(http.receive())  # the body has been read, so only a disconnect can come
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
            if not answering.done():
                return Response(status_code=499)
        finally:
            answering.cancel()
            leaving.cancel()
        answer = answering.result()
        if answer.error:
            return Json(answer.body, answer.status, closing)
        body = put(answer.body)
        if request.stream:
            return Response("".join(stream(body)), headers=closing, media_type="text/event-stream")
        return Json(body, headers=closing)

    routes = [
        Route(f"{root}/v1/chat/completions", completions, methods=["POST"]),
        Route(f"{root}/v1/responses", responses, methods=["POST"]),
        Route(f"{root}/v1/models", models),
        Route(f"{root}/v1/models/{{name:path}}", models),
    ]
    app = Starlette(routes=routes, exception_handlers={Refusal: failed, HTTPException: failed})
    return AuthAndSizeMiddleware(app, access, MAX_BODY_BYTES, problem)
