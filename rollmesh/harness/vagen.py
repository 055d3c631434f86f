"""Runs VAGEN's `GymImageEnv` classes, which need not be installed with VAGEN, as environments."""

import importlib.util
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from rollmesh.config.sources import read_mapping
from rollmesh.errors import EnvFault
from rollmesh.harness.env import Env
from rollmesh.types import Observation, Outcome

_METHODS = ("system_prompt", "reset", "step", "close")
_REGISTRY = "env_registry.yaml"


def registered() -> dict[str, str]:
    """Class paths by name, from VAGEN's registry: in the current folder, a checkout there, or the package."""
    paths = [Path(_REGISTRY), Path("vagen", "configs", _REGISTRY)]
    if package := importlib.util.find_spec("vagen"):
        paths += [Path(folder, "configs", _REGISTRY) for folder in package.submodule_search_locations or ()]
    classes: dict[str, str] = {}
    for path in filter(Path.is_file, reversed(paths)):
        content = read_mapping(path)
        entries = content.get("env_registry", content)
        if isinstance(entries, dict):
            classes |= {str(name): target for name, target in entries.items() if isinstance(target, str)}
    return classes


def is_gym_image_env(found: type) -> bool:
    return not issubclass(found, Env) and all(callable(getattr(found, name, None)) for name in _METHODS)


def adapted(found: type) -> type[Env]:
    return type(found.__name__, (_Adapter,), {"wrapped": found})


class _Adapter(Env):
    wrapped: ClassVar[type]

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._env = self.wrapped(dict(config))
        self._prompt = ""

    def system_prompt(self) -> str | None:
        return self._prompt or None

    async def reset(self, seed: int) -> Observation:
        seen, info = await self._call("reset", seed)
        prompt = _observation(await self._call("system_prompt"), {})
        if prompt.images:
            raise EnvFault("a system prompt cannot hold images; show them in the first observation")
        self._prompt = prompt.text
        return _observation(seen, info or {})

    async def step(self, reply: str) -> Outcome:
        seen, reward, done, info = await self._call("step", reply)
        info = info or {}
        success = bool(info.get("success") or info.get("is_success"))
        return Outcome(_observation(seen, info), reward, bool(done) or success, success, _valid(info), info)

    async def close(self) -> None:
        await self._call("close")

    async def _call(self, method: str, *args: Any) -> Any:
        result = getattr(self._env, method)(*args)
        return await result if inspect.isawaitable(result) else result


def _valid(info: Mapping[str, Any]) -> bool:
    """VAGEN's own environments say it among their metrics, and OpenAdapt's at the top."""
    match info:
        case {"is_action_valid": valid} | {"metrics": {"turn_metrics": {"action_is_valid": valid}}}:
            return bool(valid)
    return True


def _observation(seen: Any, info: Mapping[str, Any]) -> Observation:
    if not (isinstance(seen, Mapping) and "obs_str" in seen):
        raise EnvFault(f"expected a mapping with obs_str, got {seen!r:.80}")
    images = (seen.get("multi_modal_input") or {}).get("<image>") or ()
    return Observation(seen["obs_str"], tuple(images), info.get("state_key"))
