"""A shop to search, browse and buy in, over a catalogue in WebShop's files."""

import itertools
import logging
import os
import random
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from rollmesh.config.schema import Count, Integer, Name
from rollmesh.data.sources import SAMPLES, Source, once
from rollmesh.envs.text.webshop_catalogue import COLUMNS, Catalogue, Product
from rollmesh.envs.text.webshop_reward import match
from rollmesh.errors import InputError
from rollmesh.harness.rules import Rules
from rollmesh.types import Observation, Outcome

log = logging.getLogger(__name__)

PAGE = 10
GRL_DATA = Path("external/webshop-minimal/webshop_minimal/data")
_FILES = {
    "small": ("items_shuffle_1000.json", "items_ins_v2_1000.json"),
    "full": ("items_shuffle.json", "items_ins_v2.json"),
}
_HUMAN_GOALS = "items_human_ins.json"
_ACTION = re.compile(r"(search|click)\s*\[(.*)\]", re.IGNORECASE | re.DOTALL)
_NONE = BeforeValidator(lambda value: None if value == "None" else value)  # GRL's files spell null as Python does


class Settings(Source):
    attributes_path: Name | None = None
    """Maps each asin to `attributes`, `instruction` and `instruction_attributes`. An instruction makes a goal for each
    combination of its product's options. null is `items_ins_v2_1000.json` or `items_ins_v2.json`, beside the
    products."""
    human_goals_path: Name | None = None
    """Maps each asin to a list of `instruction`, `instruction_attributes` and `instruction_options`. null is
    `items_human_ins.json`, beside the products or a folder up."""
    dataset_size: Literal["small", "full"] | None = None
    """Where `dataset_path` is a folder, `small` reads `items_shuffle_1000.json` and `full` reads `items_shuffle.json`,
    there or in a subfolder of that name. Without a path the folder is `external/webshop-minimal/webshop_minimal/data`;
    if that is missing, `small` plays the sample, with a warning."""
    human_goals: bool = False
    """Takes the goals from `human_goals_path`."""
    num_products: Annotated[Count | None, _NONE] = None
    """Uses only the first so many products."""
    limit_goals: Annotated[Annotated[Integer, Field(ge=-1)] | None, _NONE] = None
    """Uses a fixed sample of so many goals."""
    observation_mode: Literal["text", "text_rich"] = "text"
    """`text` joins a page with `[SEP]`, and `text_rich` marks its buttons. There is no HTML."""
    show_attrs: bool = False
    """Adds an `attributes` page."""
    server: Annotated[None, _NONE] = None
    """Accepted from GRL's files, and only as null or `None`."""
    filter_goals: Annotated[None, _NONE] = None
    """Accepted from GRL's files, and only as null or `None`."""


@dataclass(frozen=True)
class _Place:
    """Where the shopper is. Each field lies one page deeper than the one before."""

    results: Sequence[Product] | None = None
    page: int = 1
    product: Product | None = None
    chosen: Mapping[str, str] = field(default_factory=dict)
    details: Sequence[str] | None = None
    bought: bool = False


@dataclass(frozen=True)
class _Button:
    label: str
    leads_to: _Place
    pressed: bool = False


class WebShop(Rules):
    agent_defaults: ClassVar[Mapping[str, Any]] = {
        "system_prompt": "You shop online for a customer.",
        "prompt": (
            "Buy what the instruction asks for. search[words] lists products, and click[label] presses a button. "
            "Open a product, click each option that the instruction names, then click[buy now]."
        ),
        "max_turns": 11,
        "max_actions_per_turn": 10,
        "max_actions_all_turns": 30,
    }

    def __init__(self, config: Mapping[str, Any]) -> None:
        self.settings = Settings.of(config)

    @classmethod
    def size(cls, config: Mapping[str, Any]) -> int:
        return len(shop_of(Settings.of(config))[1])

    @classmethod
    def row_ids(cls, config: Mapping[str, Any]) -> Iterator[str]:
        catalogue, goals = shop_of(Settings.of(config))
        return (catalogue.goal(number).text for number in goals)

    def start(self, seed: int) -> Observation:
        self._catalogue, goals = shop_of(self.settings)
        self._catalogue.prepare()
        self._goal, self._place = self._catalogue.goal(goals[seed % len(goals)]), _Place()
        return self._look()

    def act(self, action: str) -> Outcome:
        found = _ACTION.fullmatch(action.strip())
        verb, argument = (found[1].lower(), " ".join(found[2].lower().split())) if found else ("", "")
        if verb == "search" and argument:
            place = _Place(self._catalogue.search(argument))
        elif verb == "click" and argument in (buttons := self._buttons()):
            place = buttons[argument].leads_to
        else:
            return Outcome(self._look(), valid=False)
        self._place = place
        if not (place.bought and place.product):
            return Outcome(self._look())
        met = match(self._goal, place.product, place.chosen)
        seen = Observation(f"You bought {place.product.asin}. Score: {met.reward:.2f}")
        info = {"asin": place.product.asin, "match": asdict(met)}
        return Outcome(seen, met.reward, done=True, success=met.reward == 1, info=info)

    def _look(self) -> Observation:
        page = ["Instruction:", self._goal.text, *self._page()]
        if self.settings.observation_mode == "text":
            text = " [SEP] ".join(_shown(page, lambda button: button.label))
            if chosen := self._place.chosen:  # plain text cannot show which buttons are pressed
                text += " [SEP] Selected: " + ", ".join(f"{name}: {value}" for name, value in sorted(chosen.items()))
        else:
            text = "\n".join(_shown(page, _rich))
        actions = [f"click[{label}]" for label in self._buttons()] or ["search[<words>]"]
        return Observation(f"{text}\nAvailable actions: {', '.join(actions)}")

    def _buttons(self) -> dict[str, _Button]:
        """Two options may share a label, as a width and a height do. A click then goes to the one not yet chosen."""
        buttons: dict[str, _Button] = {}
        for button in (part for part in self._page() if isinstance(part, _Button)):
            label = button.label.lower()
            if label not in buttons or self._fills_more(button, buttons[label]):
                buttons[label] = button
        return buttons

    @staticmethod
    def _fills_more(button: _Button, other: _Button) -> bool:
        return other.pressed or len(button.leads_to.chosen) > len(other.leads_to.chosen)

    def _page(self) -> list[str | _Button]:
        here = self._place
        if here.results is None:
            return ["Search"]
        home = _Button("Back to Search", _Place())
        if here.details is not None:
            return [home, _Button("< Prev", replace(here, details=None)), *here.details]
        if here.product:
            return [home, _Button("< Prev", _Place(here.results, here.page)), *self._item(here.product)]
        page: list[str | _Button] = [home, f"Page {here.page} (Total results: {len(here.results)})"]
        if here.page > 1:
            page.append(_Button("< Prev", replace(here, page=here.page - 1)))
        if here.page * PAGE < len(here.results):
            page.append(_Button("Next >", replace(here, page=here.page + 1)))
        for product in here.results[(here.page - 1) * PAGE : here.page * PAGE]:
            page += [_Button(product.asin, replace(here, product=product)), product.title, product.price_tag]
        return page

    def _item(self, product: Product) -> list[str | _Button]:
        here = self._place
        page: list[str | _Button] = []
        for name, values in product.options.items():
            page.append(name)
            for value in values:
                picked = replace(here, chosen={**here.chosen, name: value})
                page.append(_Button(value, picked, pressed=here.chosen.get(name) == value))
        details = {"Description": [product.description], "Features": product.features, "Reviews": ["No reviews."]}
        if self.settings.show_attrs:
            details["Attributes"] = [*product.attributes, product.query, " > ".join(product.categories)]
        page += [product.title, f"Price: {product.price_tag}"]
        page += [_Button(label, replace(here, details=lines)) for label, lines in details.items()]
        return [*page, _Button("Buy Now", replace(here, bought=True))]


def _shown(page: Sequence[str | _Button], button: Callable[[_Button], str]) -> list[str]:
    return [part if isinstance(part, str) else button(part) for part in page if part]


def _rich(button: _Button) -> str:
    tag = "clicked button" if button.pressed else "button"
    return f"[{tag}] {button.label} [{tag}_]"


@once
def shop_of(settings: Settings) -> tuple[Catalogue, Sequence[int]]:
    """The catalogue, and the numbers of the goals in play."""
    source, attributes, human_goals = _locate(settings)
    rows = itertools.islice(source.rows(COLUMNS, "webshop_items.jsonl"), settings.num_products)
    catalogue = Catalogue(rows, attributes, human_goals if settings.human_goals else None, settings.encoding)
    goals = range(catalogue.goals)
    if settings.limit_goals is None or not 0 <= settings.limit_goals < len(goals):
        return catalogue, goals
    return catalogue, sorted(random.Random(0).sample(goals, settings.limit_goals))


def _locate(settings: Settings) -> tuple[Source, Path, Path]:
    """The products, and the files of their attributes and of the goals that people wrote."""
    size = settings.dataset_size or "small"
    given = settings.dataset_path or (str(GRL_DATA) if settings.dataset_size and GRL_DATA.is_dir() else None)
    if given and (folder := Path(os.path.expanduser(given))).is_dir():
        given = str(_first(folder / _FILES[size][0], folder / size / _FILES[size][0]))
    source = settings.model_copy(update={"dataset_path": given})
    if given:
        items = source.files()[0]
        attributes = items.with_name(dict(_FILES.values()).get(items.name, _FILES[size][1]))
        human_goals = _first(items.with_name(_HUMAN_GOALS), items.absolute().parent.parent / _HUMAN_GOALS)
        if not (settings.attributes_path or attributes.exists()):
            raise InputError(f"attributes_path is missing, and there is no {attributes.name} beside {items}")
    elif size == "full":
        raise InputError(f"dataset_size: full needs a dataset_path: the folder that holds {_FILES[size][0]}")
    else:
        attributes, human_goals = SAMPLES / "webshop_attributes.json", SAMPLES / "webshop_goals.json"
        if settings.dataset_size:
            log.warning("webshop plays its own sample: there is no dataset_path, and no folder %s", GRL_DATA)
    return (
        source,
        Path(os.path.expanduser(settings.attributes_path or attributes)),
        Path(os.path.expanduser(settings.human_goals_path or human_goals)),
    )


def _first(*paths: Path) -> Path:
    return next(filter(Path.exists, paths), paths[0])
