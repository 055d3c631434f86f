"""The EnvProxy's HTTP API. It runs in the command's process, since Serve's HTTP proxy is one for a whole cluster."""

import asyncio
from typing import Any

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException

from rollmesh.serve.api import schema
from rollmesh.serve.api.auth import MAX_BODY_BYTES, TOKEN_VARIABLE, problem
from rollmesh.serve.api.sessions import HttpSessions, SessionProgress
from rollmesh.web.middleware import AuthAndSizeMiddleware, Json
from rollmesh.web.server import Access, Refusal

_DESCRIPTION = (
    "Open a session, step it, finish it for its score, and close it, under the machine locks that training uses. "
    f"A request holds at most {MAX_BODY_BYTES} bytes of JSON. A fault is status 502, and its episode has no score."
)
_PROBLEMS: dict[int | str, str] = {
    404: "`no_task`, or `no_session`: it never existed, was closed or has expired.",
    409: "Nothing ran: `wrong_turn`, `in_progress` or `ended`.",
    422: "`invalid`: the body does not fit its schema, or the seed is no row of the task.",
    502: "`fault`, `crash` or `timeout`: the environment failed. The episode is over, and has no score.",
    503: "`busy`: nothing came free in time. `closed`: the session or the proxy is closing.",
    "default": "`unauthorized` (401), `forbidden` (403), `too_slow` (408), `too_large` (413) or `not_json` (415).",
}


def make_app(sessions: HttpSessions, access: Access) -> FastAPI:
    bearer = HTTPBearer(auto_error=False, description=f"The server's {TOKEN_VARIABLE}.")  # the middleware checks
    app = FastAPI(
        title="rollmesh EnvProxy",
        version="1",
        description=_DESCRIPTION,
        docs_url=None,  # FastAPI's pages load their scripts from a CDN
        redoc_url=None,
        dependencies=[Depends(bearer)] if access.token else [],
        default_response_class=Json,
        generate_unique_id_function=lambda route: route.name,
        exception_handlers=dict.fromkeys([Refusal, RequestValidationError, HTTPException], _as_problem),
    )
    app.add_middleware(AuthAndSizeMiddleware, access=access, max_bytes=MAX_BODY_BYTES, problem=problem)

    @app.get("/tasks", responses=_problems())
    async def list_tasks() -> list[schema.Task]:
        """The tasks that are served. Their configs stay on the server."""
        return [
            schema.Task(
                name=name,
                env=offer.task.env,
                max_turns=offer.task.max_turns,
                size=offer.size,
                machines=[machine.name for machine in offer.machines],
            )
            for name, offer in sessions.offered.items()
        ]

    @app.post("/sessions", status_code=201, response_model=schema.Opened, responses=_problems(404, 422, 502, 503))
    async def open_session(body: schema.OpenRequest, request: Request) -> Response:
        """Wait for a machine, if the task has any, and reset an environment. Disconnecting gives up the slot."""
        session = sessions.open(body.task, body.seed, body.wait)
        disconnect = asyncio.ensure_future(request.receive())  # the body has been read, so nothing else can come
        disconnect.add_done_callback(lambda done: None if done.cancelled() else session.leave())
        try:
            opening = await session.opened()
        except BaseException:
            session.leave()
            raise
        finally:
            disconnect.cancel()
        task = session.offered.task
        opened = schema.Opened(
            id=session.id,
            observation=schema.Observation.of(opening.observation),
            system_prompt=opening.system_prompt,
            tools=opening.tools,
            reply_prefix=task.reply_prefix or opening.reply_prefix,
            reply_suffix=task.reply_suffix,
            max_turns=task.max_turns,
            idle_seconds=sessions.idle,
        )
        return Json(opened.model_dump(), 201)

    @app.get("/sessions/{id}", responses=_problems(404, 422, 502))
    async def get_session(id: str) -> schema.Status:
        """Where the episode stands. Like every request that names the session, this puts off its expiry."""
        (session := sessions.find(id)).require_sound()
        task, now = session.offered.name, session.progress
        return schema.Status(
            task=task,
            seed=session.seed,
            turns=now.turn,
            stop=_stop(now),
            in_progress=session.busy,
            finished=now.finished,
        )

    @app.post("/sessions/{id}/step", response_model=schema.Stepped, responses=_problems(404, 409, 422, 502, 503))
    async def step(id: str, body: schema.StepRequest) -> Response:
        """Act on one reply. The latest step, sent again, gets the same answer and does not run twice."""
        now, repeated = await sessions.find(id).step(body.turn, body.reply)
        assert now.outcome
        fields = schema.Outcome.fields_of(now.outcome)
        return Json(schema.Stepped(turn=now.turn, stop=_stop(now), repeated=repeated, **fields).model_dump())

    @app.post("/sessions/{id}/finish", response_model=schema.Score, responses=_problems(404, 409, 422, 502, 503))
    async def finish(id: str) -> Response:
        """Score the episode, at any turn, and give its machine back. Sent again, it gets the same answer."""
        now = await sessions.find(id).finish()
        final = schema.Outcome(**schema.Outcome.fields_of(now.outcome)) if now.outcome else None
        score = schema.Score(
            reward=now.reward,
            success=now.success,
            turns=now.turn,
            stop=_stop(now),
            final=final,
            components=now.components,
        )
        return Json(score.model_dump())

    @app.delete("/sessions/{id}", status_code=204, response_class=Response, responses=_problems(404, 422))
    async def close_session(id: str) -> None:
        """Close the environment, after any call that is under way, and forget the session. It is not scored."""
        (session := sessions.find(id)).leave()
        await asyncio.wait([session.life])

    return app


def _stop(progress: SessionProgress) -> Any:
    return progress.stop and progress.stop.value


def _problems(*statuses: int | str) -> dict[int | str, dict[str, Any]]:
    return {status: {"model": schema.Problem, "description": _PROBLEMS[status]} for status in (*statuses, "default")}


async def _as_problem(_: Request, error: Any) -> Response:
    if isinstance(error, RequestValidationError):  # FastAPI's own answer would quote the whole input
        first = error.errors()[0]
        where = ".".join(part for part in first["loc"][1:] if isinstance(part, str)) or "body"
        return problem(Refusal(422, "invalid", f"{where:.80}: {first['msg']}"))
    if isinstance(error, HTTPException):
        detail = f"{error.detail}; /openapi.json describes this API"
        return problem(Refusal(error.status_code, "bad_request", detail), error.headers)
    return problem(error)
