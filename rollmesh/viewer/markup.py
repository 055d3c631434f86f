"""The templates, and how they write numbers, times and links. They escape every value."""

import json
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import jinja2

from rollmesh.viewer.run import Batch, Curve, RunView
from rollmesh.viewer.success import reports_success
from rollmesh.viewer.timing import PHASES, Axis, percentages, phase_totals, with_the_rest
from rollmesh.viewer.transcript import scenes_of

_NONE = "\N{EN DASH}"


def render(template: str, variables: dict[str, Any]) -> bytes:
    """An environment's text need not be valid UTF-8."""
    return _TEMPLATES.get_template(f"{template}.html").render(variables).encode(errors="backslashreplace")


def link(page: str, runs: RunView | list[RunView] | None = None, batch: Batch | None = None, **params: Any) -> str:
    """Relative, so that the pages work behind a proxy's prefix too."""
    names = [run.name for run in ([runs] if isinstance(runs, RunView) else runs or [])]
    query = {"run": names, **({"side": batch.side, "step": batch.step} if batch else {}), **params}
    given = {key: value for key, value in query.items() if value is not None}
    return f"{page}?{urlencode(given, doseq=True, errors='replace')}"


def number(value: float | None) -> str:
    if value is None:
        return _NONE
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value + 0.0:.3g}"


def signed(value: float | None) -> str:
    return f"+{number(value)}" if value and value > 0 else number(value)


def sign(value: float | None) -> str:
    return "flat" if not value else "up" if value > 0 else "down"


def percent(value: float | None) -> str:
    return _NONE if value is None else f"{value:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return _NONE
    for length, unit in (86_400, "d"), (3600, "h"), (60, "min"), (1, "s"):
        if seconds >= length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds * 1000:.0f} ms" if seconds >= 0.01 else f"{seconds * 1000:.1f} ms"


def as_json(value: Any, indent: int | None = None) -> str:
    return json.dumps(value, indent=indent, ensure_ascii=False)


def sparkline(curve: Curve, count: int = 40) -> str:
    """The points of a line in a box of 100 by 24, through at most `count` means."""
    size = -(-len(curve.values) // count)
    means = [sum(part) / len(part) for at in range(0, len(curve.values), size) if (part := curve.values[at:][:size])]
    low, height, width = min(means), max(means) - min(means), max(len(means) - 1, 1)
    heights = [22 - 20 * (mean - low) / height if height else 12 for mean in means]
    return " ".join(f"{100 * at / width:.1f},{y:.1f}" for at, y in enumerate(heights))


_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters |= {
    function.__name__: function for function in (number, signed, sign, percent, duration, as_json, sparkline)
}
_TEMPLATES.globals |= {
    "link": link,
    "scenes_of": scenes_of,
    "phase_totals": phase_totals,
    "percentages": percentages,
    "with_the_rest": with_the_rest,
    "reports_success": reports_success,
    "axis_over": Axis.over,
    "PHASES": PHASES,
    "now": time.time,
}
