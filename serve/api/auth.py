"""The terms of the EnvProxy's HTTP API: its token, its limit and the shape of its errors."""

from collections.abc import Mapping

from rollmesh.web.middleware import Json
from rollmesh.web.server import Access, Refusal

TOKEN_VARIABLE = "ROLLMESH_PROXY_TOKEN"
MAX_BODY_BYTES = 2**20


def proxy_access(host: str) -> Access:
    return Access.at(host, TOKEN_VARIABLE, "drive your environments")


def problem(refusal: Refusal, headers: Mapping[str, str] | None = None) -> Json:
    return Json({"error": refusal.code, "detail": str(refusal)}, refusal.status, headers)
