"""HTTP to one server. Whatever goes wrong on the way is an `EnvFault`."""

import asyncio
from functools import cache
from typing import Any

import httpx
import tenacity

from rollmesh.errors import EnvFault
from rollmesh.utils.parsing import parse_json
from rollmesh.utils.redaction import describe
from rollmesh.web.addresses import is_loopback, name_of

RECONNECT_PAUSES: tuple[float, ...] = (0.2, 1.0)

_trust = cache(httpx.create_ssl_context)  # reading the certificates takes longer than handing a machine over


class Server:
    def __init__(self, url: httpx.URL, timeout: float) -> None:
        self.name = name_of(url)
        self._timeout = timeout
        # A connection for each request: on a reused one, a failure does not tell whether the request was sent.
        self._client = httpx.AsyncClient(
            base_url=url, timeout=None, headers={"Connection": "close"}, verify=_trust(), trust_env=not is_loopback(url)
        )

    async def request(self, method: str, path: str, body: Any = None, timeout: float | None = None) -> httpx.Response:
        """The answer, whatever its status. A request is tried again only if no connection was made."""
        limit, pauses = timeout or self._timeout, iter(RECONNECT_PAUSES)
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(httpx.ConnectError),
            stop=tenacity.stop_after_attempt(1 + len(RECONNECT_PAUSES)),
            wait=lambda _: next(pauses, 0),
            reraise=True,
        )
        try:
            async with asyncio.timeout(limit):
                return await retrying(self._client.request, method, path, json=body)
        except TimeoutError:
            raise EnvFault(f"{self.name} gave no answer to {method} {path} within {limit:g} s") from None
        except httpx.ConnectError as error:
            raise EnvFault(f"cannot connect to {self.name}: {describe(error)}") from None
        except httpx.HTTPError as error:
            raise EnvFault(f"{self.name} gave no answer to {method} {path}: {describe(error)}") from None

    async def require(self, method: str, path: str, body: Any = None, timeout: float | None = None) -> httpx.Response:
        response = await self.request(method, path, body, timeout)
        if response.status_code != httpx.codes.OK:
            raise self.fault(response)
        return response

    def fault(self, response: httpx.Response) -> EnvFault:
        said = fields(response)
        reason = " ".join(str(said.get("message") or said.get("reason") or said.get("error") or response.text).split())
        request = response.request
        return EnvFault(
            f"{self.name} answered {request.method} {request.url.path} with {response.status_code}: {reason:.200}"
        )

    async def aclose(self) -> None:
        await self._client.aclose()


def fields(response: httpx.Response) -> dict[str, Any]:
    """The JSON object in an answer; empty if it holds anything else."""
    try:
        value = parse_json(response.content)
    except ValueError:
        return {}
    return value if isinstance(value, dict) else {}


def no_such_route(response: httpx.Response) -> bool:
    """The VM's server turns every error into a 500, whose message opens with the true status."""
    said = fields(response)
    return str(said.get("message")).startswith("404 ") or (response.status_code == 404 and "error" not in said)
