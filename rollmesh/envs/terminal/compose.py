"""Reads a task's Compose file.

Compose itself would mount any path of the host, read its variables and publish its ports, as the file says. So only
the keys below are taken, and the sandbox starts the services.
"""

import graphlib
import io
import re
import shlex
from collections.abc import Mapping
from itertools import permutations
from pathlib import PurePath
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from rollmesh.config.schema import Count, Section
from rollmesh.errors import InputError

_VARIABLE = re.compile(r"\$(?:(\$)|([A-Za-z_]\w*)|\{(\w+)(?:(:?)([-+?])((?:[^{}]|\{[^{}]*\})*))?\})")
_TEMPLATE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
# Limits are rollmesh's to set, and no port of the host is opened.
_IGNORED = {"ports", "expose", "restart", "labels", "logging", "pull_policy", "stop_grace_period", "stop_signal"}
_IGNORED |= {"deploy", "cpus", "mem_limit", "mem_reservation", "memswap_limit", "pids_limit", "ulimits"}


def interpolate(value: Any, variables: Mapping[str, str]) -> Any:
    """`${NAME:-default}` and its kin, from `variables` and never from the host's."""

    def replace(match: re.Match[str]) -> str:
        dollar, bare, name, colon, operator, word = match.groups()
        found = variables.get(bare or name)
        given = bool(found) if colon else found is not None
        if operator == "?" and not given:
            raise InputError(f"it needs the variable {name}; give that in `variables`")
        if operator == "+":
            return interpolate(word, variables) if given else ""
        return dollar or (interpolate(word, variables) if operator == "-" and not given else found or "")

    if isinstance(value, dict):
        return {key: interpolate(item, variables) for key, item in value.items()}
    if isinstance(value, list):
        return [interpolate(item, variables) for item in value]
    return _VARIABLE.sub(replace, value) if isinstance(value, str) else value


def fill_templates(values: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Harbor's rule for task.toml: only a whole `${NAME}` or `${NAME:-default}` is replaced, and needs a value."""
    filled = dict(values)
    for key, value in values.items():
        if match := _TEMPLATE.fullmatch(value):
            name, default = match.groups()
            if name not in variables and default is None:
                raise InputError(f"it needs the variable {name}; give that in `variables`")
            filled[key] = variables.get(name, default)
    return filled


def read_variables(text: str) -> dict[str, str]:
    """The lines of an `env_file`."""
    pattern = r"""\s*(?:export\s+)?(\w+)\s*=\s*(?:"(.*)"|'(.*)'|(.*?))(?:\s+#.*)?\s*"""
    lines = [re.fullmatch(pattern, line) for line in io.StringIO(text)]
    return {line[1]: line[2] or line[3] or line[4] or "" for line in lines if line}


def _pairs(value: Any) -> Any:
    """A name without a value would take the host's, and is left out."""
    if isinstance(value, list):
        return dict(str(item).split("=", 1) for item in value if "=" in str(item))
    if isinstance(value, dict):
        return {
            key: str(item).lower() if isinstance(item, bool) else item
            for key, item in value.items()
            if item is not None
        }
    return value


def _named(value: Any) -> Any:
    value = dict.fromkeys(map(str, value)) if isinstance(value, list) else value or {}
    return {name: item or {} for name, item in value.items()} if isinstance(value, dict) else value


def _seconds(value: Any) -> Any:
    parts = re.findall(r"([\d.]+)(us|ms|s|m|h)", value) if isinstance(value, str) else ()
    return sum(float(number) * _UNITS[unit] for number, unit in parts) if parts else value


def _or_text(convert: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: convert(value) if isinstance(value, str) else value)


def _mount(text: str) -> dict[str, Any]:
    source, target, *options = text.split(":") if ":" in text else ("", text)
    return {
        "source": source,
        "target": target,
        "read_only": "ro" in ",".join(options).split(","),
        "type": "bind" if text.startswith(tuple("./~:")) and ":" in text else "volume",
    }


def _inside(path: str, folder: str) -> bool:
    return PurePath(path).is_relative_to(folder)


Word = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*$")]
ImageName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w./:@-]*$")]
Pairs = Annotated[dict[Annotated[str, Field(pattern=r"^[^=]+$")], str], BeforeValidator(_pairs)]
Words = Annotated[list[str], _or_text(shlex.split)]
Several = Annotated[list[str], _or_text(lambda text: [text])]
Seconds = Annotated[float, BeforeValidator(_seconds), Field(gt=0)]


class Part(Section):
    @model_validator(mode="before")
    @classmethod
    def _without_extensions(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if key not in _IGNORED and not str(key).startswith("x-")}


class Build(Part):
    context: str = "."
    dockerfile: str = "Dockerfile"
    args: Pairs = Field(default_factory=dict)
    target: Word | None = None


class Mount(Part):
    type: Literal["bind", "volume", "tmpfs"] = "volume"
    source: str = ""
    target: Annotated[str, Field(pattern=r"^/[^:,]+$")]
    read_only: bool = False


class Health(Part):
    test: Annotated[list[str], _or_text(lambda text: ["CMD-SHELL", text])] = Field(default_factory=list)
    interval: Seconds = 30
    timeout: Seconds = 30
    retries: Count = 3
    start_period: Any = None
    start_interval: Any = None
    disable: bool = False


class Dependency(Part):
    condition: Literal["service_started", "service_healthy", "service_completed_successfully"] = "service_started"
    required: bool = True


class Link(Part):
    aliases: list[Word] = Field(default_factory=list)


class Network(Part):
    driver: Literal["bridge"] = "bridge"
    internal: bool = False
    name: str = ""


class Volume(Part):
    driver: Literal["local"] = "local"
    name: str = ""


class Service(Part):
    image: ImageName | None = None
    build: Annotated[Build, _or_text(lambda text: {"context": text})] | None = None
    platform: ImageName | None = None
    container_name: Word | None = None
    hostname: Word | None = None
    entrypoint: Words | None = None
    command: Words | None = None
    environment: Pairs = Field(default_factory=dict)
    env_file: Several = Field(default_factory=list)
    working_dir: str | None = None
    user: str | None = None
    tty: bool = False
    stdin_open: bool = False
    init: bool = False
    shm_size: Word | None = None
    tmpfs: Several = Field(default_factory=list)
    volumes: list[Annotated[Mount, _or_text(_mount)]] = Field(default_factory=list, max_length=32)
    network_mode: Literal["bridge", "none"] | None = None
    networks: Annotated[dict[Word, Link], BeforeValidator(_named)] = Field(default_factory=dict)
    extra_hosts: Several = Field(default_factory=list)
    dns: Several = Field(default_factory=list)
    healthcheck: Health | None = None
    depends_on: Annotated[dict[Word, Dependency], BeforeValidator(_named)] = Field(default_factory=dict)
    privileged: bool = False
    cap_add: list[Word] = Field(default_factory=list)
    cap_drop: list[Word] = Field(default_factory=list)


class Compose(Part):
    services: Annotated[dict[Word, Service], Field(max_length=16)]
    networks: Annotated[dict[Word, Network], BeforeValidator(_named)] = Field(default_factory=dict)
    volumes: Annotated[dict[Word, Volume], BeforeValidator(_named)] = Field(default_factory=dict)
    version: Any = None
    name: Any = None

    @model_validator(mode="after")
    def _complete(self) -> "Compose":
        for name, service in self.services.items():
            if not (service.image or service.build):
                raise ValueError(f"service {name} has neither image nor build")
            missing = service.depends_on.keys() - self.services.keys()
            missing |= service.networks.keys() - self.networks.keys() - {"default"}
            missing |= (
                {volume.source for volume in service.volumes if volume.type == "volume"} - self.volumes.keys() - {""}
            )
            if missing:
                raise ValueError(f"service {name} refers to {min(missing)}, which is not defined")
        self.order()
        return self

    def order(self) -> list[str]:
        try:
            graph = {name: service.depends_on.keys() for name, service in self.services.items()}
            return list(graphlib.TopologicalSorter(graph).static_order())
        except graphlib.CycleError:
            raise ValueError("its services depend on each other in a circle") from None

    def links(self, service: Service) -> dict[str, Link]:
        """The networks that must be made for a service. One that is alone has nobody to reach, and needs none."""
        alone = len(self.services) == 1 or service.network_mode
        return {} if alone else service.networks or {"default": Link()}

    def check_copies(self) -> None:
        """A bind mount becomes a copy. Refuse where that would make another task of it. Its source is real by now."""
        mounts = [(name, mount) for name, service in self.services.items() for mount in service.volumes]
        pairs = [(a, one, b, other) for (a, one), (b, other) in permutations(mounts, 2) if one.source and other.source]
        shared = {(a, one) for a, one, b, other in pairs if a != b and one.source == other.source}
        for a, one, b, other in (pair for pair in pairs if pair[1].type == "bind"):
            if a == b and (b, other) in shared and other.type == "volume" and _inside(one.target, other.target):
                raise InputError(f"{a}'s mount at {one.target} would be copied into a volume that other services see")
            writable = not (one.read_only and other.read_only)
            if a != b and other.type == "bind" and writable and _inside(one.source, other.source):
                raise InputError(f"{a} and {b} share the writable mount at {one.target}, but each would get a copy")

    def is_internal(self, network: str) -> bool:
        return self.networks.get(network, Network()).internal
