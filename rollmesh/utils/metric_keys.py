"""The keys of metrics.jsonl that hold a task's name: `SIDE/TASK/FIGURE` and `SIDE/TASK/reward/COMPONENT`.

Both names are a user's text, with any slashes, so a component's key can look like a figure of another task. Only its
row tells them apart: a component always stands beside the `reward_mean` of its task.
"""

import re
from collections.abc import Container, Mapping
from typing import Any

COMPONENT = "/reward/"
SPENT_FROM = "rollout/episodes", "time/episode_environment", "time/episode_generating"


def split_component(key: str, keys: Container[str]) -> tuple[str, str] | None:
    """`SIDE/TASK` and the component's name; or None, if `key` is another figure. `keys` are those of its row."""
    for match in re.finditer(f"(?={COMPONENT})", key):
        prefix = key[: match.start()]
        if "/" in prefix and f"{prefix}/reward_mean" in keys:
            return prefix, key.removeprefix(prefix + COMPONENT)
    return None


def without_components(row: Mapping[str, Any]) -> dict[str, Any]:
    """The part of a row in which a key's ending says what it holds."""
    return {key: value for key, value in row.items() if not split_component(key, row)}


def components_of(row: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Those of `SIDE/TASK`, by name."""
    start = prefix + COMPONENT
    return {key.removeprefix(start): value for key, value in row.items() if key.startswith(start)}


def by_task(row: Mapping[str, Any], side: str, figure: str) -> dict[str, Any]:
    """One figure of each task that has it. `side` is "train" or "eval"."""
    pattern = re.compile(f"{side}/(.*)/{re.escape(figure)}", re.DOTALL)
    return {match[1]: value for key, value in without_components(row).items() if (match := pattern.fullmatch(key))}


def pass_rates(row: Mapping[str, Any], prefix: str) -> dict[int, Any]:
    """The pass@k of `eval/TASK`, by k."""
    pattern = re.compile(re.escape(prefix) + "/pass@([0-9]+)")
    return {int(match[1]): value for key, value in row.items() if (match := pattern.fullmatch(key))}


def spent(row: Mapping[str, Any]) -> dict[str, float]:
    """What a step's scored episodes cost. An episode holds its machine for all but the wait to get it."""
    episodes, acting, generating = (row.get(key) or 0 for key in SPENT_FROM)
    seconds = acting + generating
    return {"episodes": episodes, "machine_hours": episodes * seconds / 3600}
