"""The client of the server inside the VM."""

import hashlib
import io
import re
from typing import Any

import httpx
from PIL import Image

from rollmesh.envs.waa.actions import Action, Verb
from rollmesh.envs.waa.commands import LEAVE_CORNER, WINDOWS_NOTCH, source_of
from rollmesh.envs.waa.settings import Settings
from rollmesh.errors import EnvFault
from rollmesh.web.addresses import parse_url
from rollmesh.web.client import Server, fields, no_such_route

EVALUATE_SERVICE = "evaluate_server"

_FAIL_SAFE = re.compile("fail-safe triggered|failsafeexception", re.IGNORECASE)
_KEY_DIGITS = 16


class Desktop(Server):
    def __init__(self, settings: Settings) -> None:
        super().__init__(parse_url(settings.server_url[0]), settings.request_timeout)
        self._has_tree = settings.state_key == "accessibility"
        self._notch: int | None = None

    async def probe(self) -> None:
        # The evaluate server's probe succeeds whatever state the VM is in.
        if fields(await self.require("GET", "/probe")).get("service") == EVALUATE_SERVICE:
            response = await self.request("GET", "/screenshot")
            if not response.is_success:
                raise EnvFault(f"{self.name} is an evaluate server; server_url is the one in the VM")

    async def screenshot(self) -> tuple[bytes, tuple[int, int]]:
        """A PNG, and its width and height."""
        data = (await self.require("GET", "/screenshot")).content
        try:
            with Image.open(io.BytesIO(data)) as image:
                image.verify()
                return data, image.size
        except (OSError, SyntaxError):
            raise EnvFault(f"{self.name} sent a screenshot that is not a whole picture") from None

    async def state_key(self, screenshot: bytes) -> str:
        """The accessibility tree does not change with the pointer or a blinking caret, so it is preferred."""
        if self._has_tree:
            try:
                response = await self.request("GET", "/accessibility?backend=uia")
            except EnvFault as fault:
                raise EnvFault(f"{fault}. `state_key: screenshot` does without the accessibility tree") from None
            if response.is_success and (tree := fields(response).get("AT")):
                return hashlib.sha256(str(tree).encode(errors="replace")).hexdigest()[:_KEY_DIGITS]
            self._has_tree = not no_such_route(response)
        return hashlib.md5(screenshot, usedforsecurity=False).hexdigest()[:_KEY_DIGITS]

    async def close_windows(self) -> bool:
        """False if the server cannot."""
        response = await self._past_fail_safe("/setup/close_all", {})
        if not (response.is_success or no_such_route(response)):
            raise self.fault(response)
        return response.is_success

    async def perform(self, action: Action) -> str:
        """Returns the source that ran."""
        if action.verb is Verb.SCROLL and self._notch is None:
            platform = await self.request("GET", "/platform")
            self._notch = WINDOWS_NOTCH if platform.text.strip() == "Windows" else 1
        source = source_of(action, self._notch or 1)
        response = await self._past_fail_safe("/execute_windows", {"command": source})
        if response.status_code != httpx.codes.OK:
            raise self.fault(response)
        return source

    async def _past_fail_safe(self, path: str, body: dict[str, Any]) -> httpx.Response:
        """The one answer after which a request is sent again: pyautogui checks for a corner before it acts."""
        response = await self.request("POST", path, body)
        if response.is_server_error and _FAIL_SAFE.search(response.text):
            await self.require("POST", "/execute", {"command": LEAVE_CORNER})
            response = await self.request("POST", path, body)
        return response
