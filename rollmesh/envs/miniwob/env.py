"""An episode on a MiniWoB++ page."""

from collections.abc import Mapping
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from rollmesh.config.explain import nearest
from rollmesh.config.schema import Name, NonNegative
from rollmesh.envs.miniwob.actions import Action, InvalidAction, as_text, parse
from rollmesh.envs.miniwob.browser import HEIGHT, WIDTH, Browser, find_browser
from rollmesh.errors import InputError
from rollmesh.harness.env import Env
from rollmesh.harness.messages import without_image_places
from rollmesh.harness.settings import EnvSettings, Names, need_extra
from rollmesh.types import Observation, Outcome

_USAGE = {
    "text": 'Reply with click "text", click NUMBER or type NUMBER "text".',
    "screenshot": f'Reply with click X Y, in pixels of the {WIDTH}x{HEIGHT} page, or type "text".',
}


class Settings(EnvSettings):
    tasks: Annotated[Names, Field(min_length=1)]
    """The pages' names, such as `click-link`. Seeds take them in turn."""
    observe: Literal["text", "screenshot", "both"] = "text"
    """How the page is shown. The instruction is always text."""
    pause: Annotated[NonNegative, Field(le=60)] = 1.0
    """Seconds that pass on the page after each action. They cost no real time, and between actions its clock stands."""
    browser: Name | None = None
    """Chromium's or Chrome's program; null looks on PATH."""
    sandbox: bool = True
    """Chromium's own. Some containers cannot start it, and as root it is always off."""


class MiniWoB(Env):
    """A page that reports full success pays 1, and anything else 0."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)
        self._tab: Any = None
        self._sound = False
        self._solved = False

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> None:
        """Every run asks this first, so what is missing is named before anything heavy starts."""
        settings = Settings.of(config)
        for name in settings.tasks:
            _address(name)
        find_browser(settings.browser)

    def system_prompt(self) -> str:
        return " ".join(usage for kind, usage in _USAGE.items() if self.settings.observe in (kind, "both"))

    async def reset(self, seed: int) -> Observation:
        self._name = self.settings.tasks[seed % len(self.settings.tasks)]
        self._browser = _browser(find_browser(self.settings.browser), self.settings.sandbox)
        await self._browser.run(self._open(seed))
        return self._observation(self._page["instruction"])

    async def step(self, reply: str) -> Outcome:
        try:
            action = parse(reply, self._page["parts"])
        except InvalidAction as error:
            return Outcome(self._observation(f"Invalid action: {error}."), valid=False)
        await self._browser.run(self._perform(action))
        if not self._page["done"]:
            return Outcome(self._observation(""))
        self._solved = self._page["reward"] >= 1
        return Outcome(
            Observation(""), float(self._solved), True, self._solved, info={"raw_reward": self._page["reward"]}
        )

    async def finish(self) -> Outcome:
        """The component gives each page its own success rate."""
        components = {self._name: float(self._solved)} if len(self.settings.tasks) > 1 else {}
        return Outcome(Observation(""), info={"task": self._name}, components=components)

    async def close(self) -> None:
        if self._tab:
            await self._browser.run(self._browser.give_back(self._tab, self._sound))

    def _observation(self, heading: str) -> Observation:
        page = "" if self.settings.observe == "screenshot" else as_text(self._page["parts"])
        return Observation(without_image_places(f"{heading}\n{page}".strip()), self._pictures)

    async def _open(self, seed: int) -> None:
        """Each episode loads its page anew, since some keep state from one problem to the next."""
        self._tab = await self._browser.take()
        await self._tab.goto(_address(self._name))
        await self._look(f"rollmesh.start({seed}, {1000 * self.settings.pause})")

    async def _perform(self, action: Action) -> None:
        tab, self._sound = self._tab, False
        if action.verb == "choose":
            await tab.evaluate("([number, text]) => rollmesh.choose(number, text)", [action.number, action.text])
        elif action.number:
            await tab.evaluate(f"rollmesh.click({action.number})")
        elif action.point:
            await tab.mouse.click(*action.point)
        if action.verb == "type":
            await tab.keyboard.type(action.text)
        elif action.verb == "press":
            await tab.keyboard.press(action.text)
        await self._look(f"rollmesh.after({1000 * self.settings.pause})")

    async def _look(self, script: str) -> None:
        self._page, self._pictures = await self._tab.evaluate(script), list[bytes]()
        if self.settings.observe != "text" and not self._page["done"]:
            self._pictures = [await self._tab.screenshot(clip={"x": 0, "y": 0, "width": WIDTH, "height": HEIGHT})]
        self._sound = True


@cache
def _browser(program: str, sandbox: bool) -> Browser:
    return Browser(program, sandbox)


@cache
def _address(name: str) -> str:
    """The pages come with the package, of which nothing else is used."""
    need_extra("miniwob", "miniwob", "playwright")
    package = find_spec("miniwob")
    assert package and package.origin
    pages = {page.stem: page for page in Path(package.origin).with_name("html").glob("miniwob/*.html")}
    if not (page := pages.get(name.removeprefix("miniwob/").removesuffix("-v1"))):
        raise InputError(f"tasks: MiniWoB++ has no page {name!r}{nearest(name, sorted(pages))}")
    return page.as_uri()
