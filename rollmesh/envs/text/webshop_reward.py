"""How well a purchase meets a goal."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from difflib import SequenceMatcher

from rollmesh.envs.text.webshop_catalogue import Goal, Product

_ALIKE = 0.85
_FILLERS = {"a", "an", "and", "at", "by", "for", "from", "in", "of", "on", "or", "the", "to", "with", "x"}


@dataclass(frozen=True)
class Match:
    attributes: int
    options: int
    price: bool
    kind: float
    reward: float


def match(goal: Goal, product: Product, chosen: Mapping[str, str]) -> Match:
    """The share of the goal's attributes, options and price that are met, scaled by the likeness in kind."""
    text = " ".join([product.title, *product.features, product.description]).lower()
    attributes = sum(
        any(_alike(wanted, own) for own in product.attributes) or wanted in text for wanted in goal.attributes
    )
    options = sum(_has_option(name, value, product, chosen) for name, value in goal.options)
    price, kind = product.price <= goal.budget, _kind(goal.product, product)
    reward = kind * (attributes + options + price) / (len(goal.attributes) + len(goal.options) + 1)
    return Match(attributes, options, price, kind, reward)


def _has_option(name: str | None, wanted: str, product: Product, chosen: Mapping[str, str]) -> bool:
    groups = [name] if name and name in product.options else list(product.options)
    picked = [chosen[group] for group in groups if group in chosen]
    if any(wanted in product.options[group] for group in groups):
        return wanted in picked  # x-large is much like large, but no substitute where both are on offer
    return any(_alike(wanted, value) for value in picked)


def _kind(wanted: Product, bought: Product) -> float:
    if bought is wanted:
        return 1.0
    naming = _naming(wanted.title)
    shared = len(naming & _naming(bought.title)) / len(naming) if naming else 0.2
    if shared < 0.1:
        return 0.1 if shared else 0.0
    same_shelf = len(set(wanted.categories) & set(bought.categories)) >= 2
    return 1.0 if shared > 0.2 or same_shelf or (wanted.query and wanted.query == bought.query) else 0.5


def _naming(title: str) -> set[str]:
    """Stands in for the title's nouns, which WebShop finds with a tagging model."""
    return {word for word in _words(title) if word.isalpha()} - _FILLERS


def _alike(one: str, other: str) -> bool:
    """The token set ratio: the words of one are all in the other, or the two are spelled nearly the same."""
    first, second = _words(one), _words(other)
    if not (first and second):
        return False
    common = sorted(first & second)
    both, left, right = (" ".join(common + sorted(rest)) for rest in (set(), first - second, second - first))
    return any(SequenceMatcher(None, a, b).ratio() > _ALIKE for a, b in ((both, left), (both, right), (left, right)))


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.lower()))
