"""What a sweep tries: points from a grid and from random draws, each resolved to a whole config.

Tune's own samplers are not used, since every point must be known and checked before Ray is imported.
"""

import itertools
import math
import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from rollmesh.config import Config, dump_config, load_config, secrets
from rollmesh.config.explain import nearest
from rollmesh.config.load import check_secrets, secret_variables
from rollmesh.config.sources import parse_override
from rollmesh.errors import InputError

DEFAULT_GRID = ("optim.lr=1e-6,2e-5", "rollout.n=4,8")
DEFAULT_SAMPLES = 8
MAX_TRIALS = 1000

Point = dict[str, str]
"""Keys and their values, as they would be typed in `key=value`."""

_Draw = Callable[[random.Random], str]
_DISTRIBUTIONS = ("uniform", "loguniform", "int", "choice")


@dataclass(frozen=True)
class Candidate:
    point: Point
    config: Config


def make_points(grid: Sequence[str], draws: Sequence[str], samples: int | None = None, seed: int = 0) -> list[Point]:
    """Each point of the grid, with each of `samples` draws. More samples leave the earlier ones as they were."""
    if samples and not draws:
        raise InputError("--samples counts random draws, so it needs --random. To repeat trials, --grid run.seed=0,1")
    axes = [_axis("--grid", text) for text in (grid if grid or draws else DEFAULT_GRID)]
    drawn = [_axis("--random", text) for text in draws]
    keys = [key for key, _ in (*axes, *drawn)]
    for key in keys:
        if keys.count(key) > 1:
            raise InputError(f"{key} is swept twice; give all of its values at once")
        if key == "run.dir":
            raise InputError("run.dir cannot be swept: each trial gets a folder inside it")
    columns = {key: _values(f"--grid {key}", text) for key, text in axes}
    samplers = {key: _sampler(f"--random {key}", text) for key, text in drawn}
    samples = (samples or DEFAULT_SAMPLES) if draws else 1
    if (count := samples * math.prod(map(len, columns.values()))) > MAX_TRIALS:
        raise InputError(f"that makes {count} trials, and a sweep takes {MAX_TRIALS} at most")
    return [
        dict(zip(columns, values, strict=True))
        | {key: draw(random.Random(f"{seed} {sample} {key}")) for key, draw in samplers.items()}
        for sample in range(samples)
        for values in itertools.product(*columns.values())
    ]


def resolve_points(points: Sequence[Point], files: Sequence[str], overrides: Sequence[str]) -> list[Candidate]:
    """A point is merged last. Of points that come to the same config, the first is kept."""
    found: dict[str, Candidate] = {}
    for point in points:
        _refuse_secrets(point)
        with naming(point):
            check_secrets(config := load_config(files, [*overrides, *as_overrides(point)]))
        found.setdefault(repr((dump_config(config), secret_variables(config))), Candidate(point, config))
    return list(found.values())


def _refuse_secrets(point: Point) -> None:
    """A trial is known by its values, which the folder and the table therefore hold as they were typed."""
    for key, text in zip(point, as_overrides(point), strict=True):
        layer = parse_override(text)
        if secrets.concealed(layer)[0] != layer:
            raise InputError(f"a swept value of {key} holds a secret; put it in a variable, and write ${{secret:NAME}}")


def as_overrides(point: Point) -> list[str]:
    return [f"{key}={value}" for key, value in point.items()]


def spell(point: Point) -> str:
    return " ".join(as_overrides(point))


@contextmanager
def naming(point: Point) -> Iterator[None]:
    """Have a refusal say which trial it is about."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error} (in the trial with {spell(point)})") from None


def _axis(option: str, text: str) -> tuple[str, str]:
    key, equals, values = text.partition("=")
    if not equals or not all(key.strip().split(".")):
        example = DEFAULT_GRID[0] if option == "--grid" else "optim.lr=loguniform:1e-6:1e-4"
        raise InputError(f"{option} {text}: give a key and its values, such as {example}")
    return key.strip(), values


def _values(subject: str, text: str) -> list[str]:
    """Split at the commas that stand outside brackets and quotes."""
    values, depth, quote, previous, escaped = [""], 0, "", ",", False
    for letter in text:
        if quote:
            closes = letter == quote and not escaped
            escaped = quote == '"' and letter == "\\" and not escaped
            quote = "" if closes else quote
        elif letter in "'\"" and previous in f",[{{:{letter}":  # elsewhere it is an apostrophe
            quote = letter
        else:
            depth += (letter in "[{") - (letter in "]}")
        if letter == "," and not (quote or depth):
            values.append("")
        else:
            values[-1] += letter
        previous = previous if letter.isspace() else letter
    if quote or depth:
        raise InputError(f"{subject}: a bracket or a quote in {text!r} has no partner")
    values = [value.strip() for value in values]
    if not all(values):
        raise InputError(f"{subject}: a value in {text!r} is empty; write null or '' if you mean it")
    return values


def _sampler(subject: str, text: str) -> _Draw:
    name, _, rest = text.strip().partition(":")
    if name not in _DISTRIBUTIONS:
        hint = nearest(name, _DISTRIBUTIONS)
        raise InputError(f"{subject}: {text!r} is not NAME:LOW:HIGH or choice:A,B with a known name{hint}")
    if name == "choice":
        values = _values(subject, rest)
        return lambda source: source.choice(values)
    try:
        low, high = map(int if name == "int" else float, rest.split(":"))
        if not (low < high and math.isfinite(high - low)):
            raise ValueError
    except (ValueError, OverflowError):
        kind = "whole numbers" if name == "int" else "numbers"
        raise InputError(f"{subject}: give {name}:LOW:HIGH, two {kind} with the lower first, not {text!r}") from None
    if name == "int":
        return lambda source: str(source.randint(int(low), int(high)))
    if name == "uniform":
        return lambda source: _brief(source.uniform(low, high), low, high)
    if low <= 0:
        raise InputError(f"{subject}: loguniform needs bounds above 0, not {low:g}")
    return lambda source: _brief(math.exp(source.uniform(math.log(low), math.log(high))), low, high)


def _brief(value: float, low: float, high: float) -> str:
    """With few digits, but enough to tell a thousand values between the bounds apart."""
    digits = 3 + max(0, math.ceil(math.log10(max(abs(low), abs(high)) / (high - low))))
    return repr(min(high, max(low, float(f"{value:.{digits}g}"))))
