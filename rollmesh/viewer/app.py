"""The viewer's routes, and who may reach them."""

import base64
import json
import re
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import FileResponse, HTMLResponse, PlainTextResponse, RedirectResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rollmesh.errors import InputError, RunError
from rollmesh.store.files import FORMAT
from rollmesh.utils.redaction import describe
from rollmesh.viewer import pages
from rollmesh.viewer.markup import link, render
from rollmesh.viewer.run import RunView
from rollmesh.viewer.run_index import RunIndex
from rollmesh.viewer.success import shown_curves
from rollmesh.web.server import Access, Refusal, bearer_token

TOKEN_VARIABLE = "ROLLMESH_VIEW_TOKEN"

# plotly.js fills an empty <style> through the object model. This is the hash of nothing.
_EMPTY = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_HEADERS = {
    "Content-Security-Policy": (
        f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY}; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


def make_app(index: RunIndex, access: Access) -> ASGIApp:
    files = {path.name: path for path in Path(__file__).with_name("static").iterdir()} | _plotly()

    def chosen(request: Request) -> list[RunView]:
        """Those that the request names, one by one or as a sweep."""
        sweep, names = request.query_params.get("sweep"), dict.fromkeys(request.query_params.getlist("run"))
        runs = [run for run in index.runs() if run.sweep == sweep] if sweep else []
        for name in names:
            if not (run := index.find(name)):
                raise Refusal(404, "no_run", f"there is no run {name}")
            runs.append(run)
        if not runs:
            raise Refusal(404, "no_run", f"{sweep} has no trials" if sweep else "choose at least one run")
        if newer := [run.name for run in runs if run.marker.format > FORMAT]:
            raise Refusal(409, "too_new", f"{newer[0]} is from a newer rollmesh; this one reads up to format {FORMAT}")
        return runs

    def home(_: Request) -> Response:
        runs = index.runs()
        return RedirectResponse(link("overview", runs) if len(runs) == 1 else "runs")

    def all_runs(request: Request) -> Response:
        runs = index.runs()
        shared = {"live": True, "watch": "pulse", "pulse": _pulse(runs)}
        return _page("runs", shared | {"runs": runs, "none_ticked": "none" in request.query_params})

    def compare(request: Request) -> Response:
        if not (request.query_params.get("run") or request.query_params.get("sweep")):
            return RedirectResponse("runs?none")
        runs, query = chosen(request), request.url.query
        shared = {"query": query, "watch": f"pulse?{query}", "pulse": _pulse(runs)}
        return _page("compare", shared | {"sweep": request.query_params.get("sweep")} | pages.compare(runs))

    def of_a_run(page: Callable[[RunView, pages.Params], pages.Page]) -> Route:
        def endpoint(request: Request) -> Response:
            run = request.state.run = chosen(request)[0]
            params = {key: value for key, value in request.query_params.items() if value}  # a form sends empty fields
            shared = {"run": run, "watch": link("pulse", run), "pulse": _pulse([run])}
            return _page(page.__name__, shared | pages.kept_list(params) | page(run, params))

        return Route(f"/{page.__name__}", endpoint)

    def curves(request: Request) -> Response:
        runs = chosen(request)
        drawn = [
            {"name": run.name, "point": run.point, "curves": shown, "tasks": run.task_curves, "spent": run.spent}
            for run, shown in zip(runs, shown_curves(runs), strict=True)
        ]
        return Response(json.dumps(drawn, separators=(",", ":")), media_type="application/json")

    def pulse(request: Request) -> Response:
        return PlainTextResponse(_pulse(chosen(request) if request.query_params else index.runs()))

    def image(request: Request) -> Response:
        run, name = chosen(request)[0], request.query_params.get("name", "")
        if not (re.fullmatch("[0-9a-f]{1,64}", name) and (png := (run.folder / "images").read(f"{name}.png"))):
            raise Refusal(404, "no_image", "there is no such image")
        return Response(png, media_type="image/png", headers={"Cache-Control": "private, max-age=31536000, immutable"})

    def static(request: Request) -> Response:
        if not (path := files.get(request.path_params["name"])):
            raise HTTPException(404)
        response = FileResponse(path, stat_result=path.stat())
        return (
            Response(status_code=304) if request.headers.get("if-none-match") == response.headers["etag"] else response
        )

    routes = [Route("/", home), Route("/runs", all_runs), Route("/static/{name}", static)]
    routes += [Route(f"/{endpoint.__name__}", endpoint) for endpoint in (compare, curves, pulse, image)]
    errors = Refusal, ValidationError, HTTPException, InputError, RunError, Exception
    app = Starlette(
        routes=[*routes, *map(of_a_run, pages.OF_A_RUN)], exception_handlers=dict.fromkeys(errors, _problem)
    )
    return _Guard(app, access)


class _Guard:
    """A browser asks its user for the token, as the password of any name."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        self._app, self._access = app, access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        app = self._app
        try:
            self._admit(Headers(scope=scope))
        except Refusal as refusal:
            ask = {"WWW-Authenticate": 'Basic realm="rollmesh"'} if refusal.status == 401 else None
            app = PlainTextResponse(f"{refusal}\n", refusal.status, ask)
        await app(scope, receive, with_headers)

    def _admit(self, headers: Headers) -> None:
        self._access.check_host(headers)
        foreign = headers.get("sec-fetch-site") in ("cross-site", "same-site")
        if foreign and headers.get("sec-fetch-dest") != "document":
            raise Refusal(403, "forbidden", "other sites may link to these pages, and do nothing else with them")
        if not self._access.accepts(bearer_token(headers) or _password(headers)):
            raise Refusal(401, "unauthorized", f"give the server's {TOKEN_VARIABLE} as the password, with any name")


def _password(headers: Headers) -> str:
    scheme, _, encoded = headers.get("authorization", "").partition(" ")
    with suppress(ValueError):
        return base64.b64decode(encoded).decode().partition(":")[2] if scheme.lower() == "basic" else ""
    return ""


def _plotly() -> dict[str, Path]:
    """Found without importing the package."""
    spec = find_spec("plotly")
    if not (spec and spec.origin and (path := Path(spec.origin).parent / "package_data" / "plotly.min.js").exists()):
        raise InputError("the viewer draws its curves with plotly; install that package")
    return {path.name: path}


def _pulse(runs: Sequence[RunView]) -> str:
    """Changes when any of the runs does."""
    return str(zlib.crc32(repr([(run.name, run.written, len(run.remote_files)) for run in runs]).encode()))


def _page(template: str, variables: dict[str, Any], status: int = 200) -> Response:
    return HTMLResponse(render(template, {"page": template, **variables}), status)


def _problem(request: Request, error: Exception) -> Response:
    if isinstance(error, Refusal):
        status, message = error.status, str(error)
    elif isinstance(error, ValidationError):
        status, message = 400, "; ".join(f"{problem['loc'][0]}: {problem['msg']}" for problem in error.errors())
    elif isinstance(error, HTTPException):
        status, message = error.status_code, error.detail
    else:  # the first two are a bucket's
        status, message = 502 if isinstance(error, InputError | RunError) else 500, describe(error)
    run = getattr(request.state, "run", None)
    return _page("problem", {"message": message, "run": run, "listed": {}, "kept": None}, status)
