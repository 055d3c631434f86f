"""The client of the evaluate server, which holds the tasks, sets them up and scores them."""

import math
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import httpx

from rollmesh.envs.waa.settings import Settings
from rollmesh.envs.waa.tasks import DesktopTask, Step, read_task, spellings
from rollmesh.errors import EnvFault
from rollmesh.web.addresses import parse_url
from rollmesh.web.client import Server, fields, no_such_route

DEFAULT_PORT = 5050


class Evaluator(Server):
    def __init__(self, url: httpx.URL, settings: Settings) -> None:
        super().__init__(url, settings.request_timeout)
        self._patience = settings.evaluate_timeout

    @classmethod
    async def find(cls, settings: Settings) -> Self:
        """At `evaluate_url`. Without one, at `server_url` if that serves tasks too, or else on its host's port 5050."""
        if settings.evaluate_url:
            return cls(parse_url(settings.evaluate_url[0]), settings)
        url = parse_url(settings.server_url[0])
        if await (same := cls(url, settings))._serves_tasks():
            return same
        await same.aclose()
        return cls(url.copy_with(port=DEFAULT_PORT), settings)

    async def probe(self) -> None:
        await self.require("GET", "/probe")
        if not await self._serves_tasks():
            raise self._misplaced()

    async def task(self, row: Path | str) -> DesktopTask:
        if isinstance(row, Path):
            return read_task(row)
        for task_id in spellings(row):
            response = await self.request("GET", f"/task/{quote(task_id, safe='')}")
            if no_such_route(response):
                raise self._misplaced()
            if response.is_success:
                try:
                    return DesktopTask.parse(task_id, fields(response))
                except ValueError as error:
                    raise EnvFault(f"{task_id} on {self.name} {error}") from None
            if response.status_code != httpx.codes.NOT_FOUND:
                raise self.fault(response)
        raise EnvFault(f"{self.name} has no task {row}")

    async def run(self, steps: list[Step]) -> list[str]:
        """Run setup steps, and return the types of those that the server does not know."""
        if not steps:
            return []
        response = await self.request("POST", "/setup", {"config": steps}, self._patience)
        results = [result for result in fields(response).get("results") or () if isinstance(result, dict)]
        for result in results:
            if result.get("status") == "error":
                raise EnvFault(f"{self.name} could not run a {result.get('type')} step: {result.get('error')!s:.200}")
        if not response.is_success or "results" not in fields(response):
            raise self.fault(response)
        return sorted({str(result.get("type")) for result in results if result.get("status") == "skipped"})

    async def score(self, task: dict[str, Any]) -> float:
        response = await self.require("POST", "/evaluate", task, self._patience)
        score = fields(response).get("score")
        if not (isinstance(score, int | float) and math.isfinite(score)):
            raise self.fault(response)
        return float(score)

    async def _serves_tasks(self) -> bool:
        return not no_such_route(await self.request("GET", "/task/-"))

    def _misplaced(self) -> EnvFault:
        return EnvFault(f"{self.name} is no evaluate server; set evaluate_url to one, usually on port 5050 or 5051")
