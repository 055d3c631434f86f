"""Reads products and goals from WebShop's files, and searches them."""

import bisect
import itertools
import math
import random
import re
import sqlite3
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from rollmesh.data.tables import Columns, Row, read_json
from rollmesh.errors import EnvFault, InputError
from rollmesh.utils.parsing import parse_json

COLUMNS = Columns(
    ("asin", "name"),
    ("full_description", "small_description", "pricing", "customization_options", "query", "product_category"),
)
MAX_RESULTS = 50
UNPRICED = 100.0
_MAX_TERMS = 64


@dataclass(frozen=True)
class Product:
    asin: str
    title: str
    description: str
    features: Sequence[str]
    price_tag: str
    price: float
    options: Mapping[str, Sequence[str]]
    attributes: Sequence[str]
    query: str
    categories: Sequence[str]


@dataclass(frozen=True)
class Goal:
    product: Product
    text: str
    attributes: Sequence[str]
    options: Sequence[tuple[str | None, str]]
    """Names and values. A goal that a person wrote has only the values."""
    budget: float = math.inf


@dataclass(frozen=True)
class _Wish:
    """Without `options`, it stands for one goal for each combination of the product's own."""

    product: Product
    text: str
    attributes: Sequence[str]
    options: Sequence[str] | None

    def count(self) -> int:
        return math.prod(map(len, self.product.options.values())) if self.options is None else 1

    def goal(self, number: int) -> Goal:
        product, text = self.product, self.text.strip(". ")
        draw = _drawn(product.asin, text)
        options: list[tuple[str | None, str]] = [(None, value) for value in self.options or ()]
        if self.options is None and product.options:
            for name, values in sorted(product.options.items()):
                number, choice = divmod(number, len(values))
                options.append((name, values[choice]))
            text += " with " + ", and ".join(f"{name}: {value}" for name, value in options)
        budgets = [limit for limit in range(10, 1000, 10) if limit > product.price][1:4]
        if not budgets:
            return Goal(product, text, self.attributes, options)
        budget = budgets[int(draw * len(budgets))]
        return Goal(product, f"{text}, and price lower than {budget:.2f} dollars", self.attributes, options, budget)


class Catalogue:
    """Goals are made when asked for: the whole of WebShop has millions."""

    def __init__(self, rows: Iterable[Row], attributes: Path, human_goals: Path | None, encoding: str | None) -> None:
        notes = _by_asin(attributes, encoding)
        written = _by_asin(human_goals, encoding) if human_goals else {}
        products: dict[str, Product] = {}
        self._wishes: list[_Wish] = []
        for row in rows:
            asin = row.text("asin", "nan").upper()
            if asin == "NAN" or asin in products:  # the scraped catalogue has both
                continue
            note = _entry(notes.get(asin) or {}, f"{attributes}: {asin}")
            product = products[asin] = _product(asin, row, note)
            entries = [_entry(item, f"{human_goals}: {asin}") for item in _listed(written.get(asin))]
            for entry in entries if human_goals else [note]:
                wanted = _phrases(entry, "instruction_attributes")
                if wanted and (text := entry.text("instruction", "")):
                    options = list(map(_option, _phrases(entry, "instruction_options"))) if human_goals else None
                    self._wishes.append(_Wish(product, text, wanted, options))
        if not self._wishes:
            raise InputError(f"{human_goals or attributes}: no product of the catalogue has an instruction here")
        self.products = list(products.values())
        self._starts = [0, *itertools.accumulate(wish.count() for wish in self._wishes)]
        self._lock = threading.Lock()

    @property
    def goals(self) -> int:
        return self._starts[-1]

    def goal(self, number: int) -> Goal:
        at = bisect.bisect_right(self._starts, number) - 1
        return self._wishes[at].goal(number - self._starts[at])

    def prepare(self) -> None:
        """Build the index now, so that the first search does not take that time."""
        with self._lock:
            _ = self._index

    def search(self, words: str) -> list[Product]:
        """The best matches for any of the words, by BM25."""
        terms = list(dict.fromkeys(re.findall(r"[^\W_]+", words.lower())))[:_MAX_TERMS]
        if not terms:
            return []
        ranked = "SELECT rowid FROM pages WHERE pages MATCH ? ORDER BY bm25(pages), rowid LIMIT ?"
        with self._lock:
            found = self._index.execute(ranked, (" OR ".join(f'"{term}"' for term in terms), MAX_RESULTS))
            return [self.products[number] for (number,) in found]

    @cached_property
    def _index(self) -> sqlite3.Connection:
        index = sqlite3.connect(":memory:", check_same_thread=False)
        try:
            index.execute("CREATE VIRTUAL TABLE pages USING fts5(text, content='', tokenize='porter unicode61')")
        except sqlite3.OperationalError as error:
            raise EnvFault(f"the search needs a Python whose SQLite has FTS5: {error}") from None
        with index:
            index.executemany("INSERT INTO pages(rowid, text) VALUES (?, ?)", enumerate(map(_indexed, self.products)))
        return index


def _indexed(product: Product) -> str:
    options = [word for name, values in product.options.items() for word in (name, *values)]
    return " ".join([product.title, product.description, *product.features[:1], *options])


def _product(asin: str, row: Row, note: Row) -> Product:
    low, high = _prices(row)
    return Product(
        asin=asin,
        title=row.text("name", ""),
        description=row.text("full_description", ""),
        features=_texts(row, "small_description"),
        price_tag=f"${low:.2f}" + (f" to ${high:.2f}" if high != low else ""),
        price=round(low + (high - low) * _drawn(asin), 2),
        options=_options(row),
        attributes=_phrases(note, "attributes"),
        query=row.text("query", "").lower(),
        categories=[part.strip() for part in re.split("[\u203a>]", row.text("product_category", "")) if part.strip()],
    )


def _prices(row: Row) -> tuple[float, float]:
    """`$12.99`, or a range such as `$9.99 - $1,050.00`."""
    if not (text := row.text("pricing", "")):
        return UNPRICED, UNPRICED
    amounts = []
    for amount in re.findall(r"\d(?:[\d.,]*\d)?", text)[:2]:
        if re.fullmatch(r"\d{1,9}(,\d{3})*(\.\d+)?", amount):
            amounts.append(float(amount.replace(",", "")))
        elif re.fullmatch(r"\d{1,9}(\.\d{3})*,\d\d?", amount):
            amounts.append(float(amount.replace(".", "").replace(",", ".")))
    if not amounts:
        raise InputError(f"{row.where}: the pricing {text[:40]!r} is no price")
    return min(amounts), max(amounts)


def _options(row: Row) -> dict[str, list[str]]:
    given = _nested(row.values.get("customization_options")) or {}
    problem = f'{row.where}: customization_options should look like {{"color": [{{"value": "red"}}]}}'
    if not isinstance(given, Mapping):
        raise InputError(problem)
    options = {}
    for name, choices in given.items():
        values = [item.get("value") if isinstance(item, Mapping) else item for item in _listed(choices)]
        if not all(isinstance(value, str | int | float) for value in values):
            raise InputError(problem)
        if labels := list(dict.fromkeys(filter(None, (_option(str(value)) for value in values)))):
            options[name.strip().lower()] = labels
    return options


def _option(value: str) -> str:
    return " ".join(value.encode(errors="replace").decode().replace("/", " | ").lower().split())


def _by_asin(path: Path, encoding: str | None) -> dict[str, Any]:
    if not isinstance(entries := read_json(path, encoding), dict):
        raise InputError(f"{path}: should be an object whose keys are the products' asins")
    return {asin.strip().upper(): entry for asin, entry in entries.items()}


def _entry(value: Any, where: str) -> Row:
    if not isinstance(value, Mapping):
        raise InputError(f"{where}: should be an object, not {value!r:.40}")
    return Row(where, {re.sub(r"\W", "_", key.strip().lower()): item for key, item in value.items()})


def _texts(row: Row, column: str) -> list[str]:
    items = _listed(_nested(row.values.get(column)))
    return list(filter(None, (Row(row.where, {column: item}).text(column, "") for item in items)))


def _phrases(row: Row, column: str) -> list[str]:
    return [text.lower() for text in _texts(row, column)]


def _nested(value: Any) -> Any:
    """A CSV cell holds a list or an object as JSON."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return parse_json(value)
        except ValueError:
            pass
    return value.strip() if isinstance(value, str) else value


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _drawn(*key: str) -> float:
    """From 0 to 1, and the same in every process."""
    return random.Random(ascii(key)).random()
