"""One headless Chromium for each process, with a tab for each episode.

Playwright runs on a thread of its own, so the browser outlives a caller's event loop. It is driven through a pipe and
ends when that closes, so even a process that is killed leaves none behind.
"""

import asyncio
import os
import shutil
import threading
from collections.abc import Coroutine
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from rollmesh.errors import EnvFault, InputError
from rollmesh.utils.redaction import describe

T = TypeVar("T")

WIDTH, HEIGHT = 160, 210
IDLE_SECONDS = 600.0
SILENT_SECONDS = 30.0
_NAMES = "chromium-headless-shell", "chromium", "chromium-browser", "google-chrome", "google-chrome-stable"
_FLAGS = "--disable-background-networking --disable-component-update --disable-sync --disable-quic --no-first-run"
_FLAGS += " --disable-gpu"
_WINDOW: Any = {"width": 500, "height": 240}


def find_browser(given: str | None) -> str:
    found = next(filter(None, map(shutil.which, [os.path.expanduser(given)] if given else _NAMES)), None)
    if not found:
        problem = f"browser: {given} is no program" if given else "there is no Chromium on PATH"
        raise InputError(f"{problem}. Install one, as with `apt install chromium`, or give its path as browser")
    return found


class Browser:
    """It starts when a tab is asked for, also after a crash, and ends when it has long been idle. Tabs are reused."""

    def __init__(self, program: str, sandbox: bool) -> None:
        self._program, self._sandbox, self._loop = program, sandbox, asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="browser", daemon=True).start()
        self._starting = asyncio.Lock()
        self._playwright: Any = None
        self._context: Any = None
        self._free: list[Any] = []
        self._taken = 0
        self._idling: asyncio.Task[None] | None = None

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Do work that uses a tab, from any loop. Trouble with the browser is no doing of the agent's."""
        try:
            return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(work, self._loop))
        except Exception as error:  # Playwright raises a plain one when its driver has died
            problem = describe(error).splitlines()[0]
            if "sandboxing failed" in str(error):
                problem = "its sandbox does not work here; set sandbox=false in the task's config"
            raise EnvFault(f"Chromium failed: {problem}") from None

    async def take(self) -> Any:
        async with self._starting:
            if self._idling:
                self._idling.cancel()
            if not await self._answers():
                await self._start()
            tab = self._free.pop() if self._free else await self._context.new_page()
            self._taken += 1
            return tab

    async def give_back(self, tab: Any, sound: bool) -> None:
        """A tab that is not `sound` may still be at work on a call."""
        self._taken -= 1
        if not self._taken:
            self._idling = asyncio.create_task(self._end_when_idle())
        if sound and tab.context is self._context:
            self._free.append(tab)
        else:
            await tab.close()

    async def _answers(self) -> bool:
        with suppress(Exception):
            return self._context and await asyncio.wait_for(self._context.cookies(), SILENT_SECONDS) is not None
        return False

    async def _start(self) -> None:
        from playwright.async_api import async_playwright

        await self._end()
        self._playwright = await async_playwright().start()
        as_root = hasattr(os, "geteuid") and os.geteuid() == 0  # Chromium's sandbox refuses that
        browser = await self._playwright.chromium.launch(
            executable_path=self._program,
            args=_FLAGS.split(),
            chromium_sandbox=self._sandbox and not as_root,
            handle_sigint=False,
        )
        context = await browser.new_context(viewport=_WINDOW, offline=True, locale="en-US", timezone_id="UTC")
        await context.add_init_script(path=Path(__file__).with_name("page.js"))
        context.set_default_timeout(0)  # the task's own timeouts apply
        self._context = context

    async def _end_when_idle(self) -> None:
        await asyncio.sleep(IDLE_SECONDS)
        async with self._starting:
            await self._end()

    async def _end(self) -> None:
        playwright, self._playwright, self._context, self._free = self._playwright, None, None, []
        if playwright:
            with suppress(Exception):  # it may be what has crashed
                await asyncio.wait_for(playwright.stop(), 2 * SILENT_SECONDS)
