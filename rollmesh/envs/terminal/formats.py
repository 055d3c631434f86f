"""Reads a task folder of terminal-bench or of Harbor into one shape."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, RootModel

from rollmesh.config.schema import Positive, Whole
from rollmesh.envs.terminal.compose import (
    Compose,
    ImageName,
    Pairs,
    Service,
    fill_templates,
    interpolate,
    read_variables,
)
from rollmesh.envs.terminal.files import Lenient, parse, read_data, read_text, vet, within
from rollmesh.envs.terminal.settings import Settings
from rollmesh.envs.terminal.task import Role, TerminalTask
from rollmesh.errors import InputError

MARKS = "task.toml", "task.yaml"
IDLE = ["sh", "-c", "sleep infinity"]
_COMPOSE_FILES = "docker-compose.yaml", "docker-compose.yml", "compose.yaml", "compose.yml"
_HOST_LOGS = "/rollmesh-host-logs"  # stands where both harnesses mount a folder of the host, and is dropped
_CLIENT = "rollmesh-client"
_CANARY = re.compile(r"\A(?:[ \t]*(?:<!--.*canary.*-->|#.*canary.*)[ \t]*\n)+", re.IGNORECASE)
_VARIABLES = {
    "T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME": "client",
    "T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME": _CLIENT,
    "T_BENCH_TASK_DOCKER_NAME_PREFIX": "task",
    "T_BENCH_TEST_DIR": "/tests",
    "T_BENCH_CONTAINER_LOGS_PATH": "/logs",
    "T_BENCH_CONTAINER_AGENT_LOGS_PATH": "/agent-logs",
    "T_BENCH_TASK_LOGS_PATH": _HOST_LOGS,
    "T_BENCH_TASK_AGENT_LOGS_PATH": _HOST_LOGS,
    "MAIN_IMAGE_NAME": "main",
    "CONTEXT_DIR": ".",
    "TEST_DIR": "/tests",
    "ENV_VERIFIER_LOGS_PATH": "/logs/verifier",
    "ENV_AGENT_LOGS_PATH": "/logs/agent",
    "ENV_ARTIFACTS_PATH": "/logs/artifacts",
    "HOST_ARTIFACTS_PATH": _HOST_LOGS,
    "HOST_VERIFIER_LOGS_PATH": _HOST_LOGS,
    "HOST_AGENT_LOGS_PATH": _HOST_LOGS,
}


def _megabytes(value: Any) -> Any:
    size = re.fullmatch(r"([\d.]+) *([KMG])i?B?", value, re.IGNORECASE) if isinstance(value, str) else None
    return round(float(size[1]) * 1024 ** ("KMG".index(size[2].upper()) - 1)) if size else value


Megabytes = Annotated[int, BeforeValidator(_megabytes), Field(ge=6)]


class _Bench(Lenient):
    instruction: str
    parser_name: Literal["pytest"] = "pytest"
    max_agent_timeout_sec: Positive = 360
    max_test_timeout_sec: Positive = 60
    run_tests_in_same_shell: bool = False


_NetworkMode = Literal["public", "no-network", "none"]


class _Phase(Lenient):
    network_mode: _NetworkMode | None = None
    environment_mode: str | None = None
    environment: Any = None
    timeout_sec: Positive | None = None
    user: str | None = None
    env: Pairs = Field(default_factory=dict)


class _Ready(Lenient):
    command: str


class _Environment(Lenient):
    build_timeout_sec: Positive = 600
    docker_image: ImageName | None = None
    cpus: Positive = 1
    memory_mb: Megabytes = Field(2048, validation_alias=AliasChoices("memory_mb", "memory"))
    storage_mb: Megabytes = Field(10240, validation_alias=AliasChoices("storage_mb", "storage"))
    gpus: Whole = 0
    workdir: str | None = None
    env: Pairs = Field(default_factory=dict)
    healthcheck: _Ready | None = None
    mcp_servers: Any = None
    os: Literal["linux"] = "linux"
    network_mode: _NetworkMode = "public"
    allow_internet: bool = True


class _Harbor(Lenient):
    agent: _Phase = _Phase()
    verifier: _Phase = _Phase()
    solution: _Phase = _Phase()
    environment: _Environment = Field(default_factory=_Environment.model_construct)
    steps: Any = None


class Keys(Lenient):
    """A line of solution.yaml: what a person would type."""

    command: str
    min_timeout_sec: float = 0
    max_timeout_sec: float = 180
    block: bool = False
    append_enter: bool = True


def read_keys(path: Path) -> list[Keys]:
    return parse(RootModel[list[Keys]], read_data(path), path.name).root


def read_task(name: str, folder: Path, settings: Settings) -> TerminalTask:
    """Raises InputError, with the reason that it cannot be played."""
    try:
        vet(folder := folder.resolve())
        if not any((folder / mark).exists() for mark in MARKS):
            raise InputError(f"there is no {' or '.join(MARKS)}")
        task = (_harbor if (folder / "task.toml").exists() else _bench)(name, folder, settings)
        if not (folder / (script := "tests/test.sh" if task.harbor else "run-tests.sh")).is_file():
            raise InputError(f"there is no {script}")
        if not task.instruction:
            raise InputError("its instruction is empty")
        if task.main not in task.compose.services:
            raise InputError(f"its Compose file has no service {task.main}")
        services = {name: _confined(task, service, settings) for name, service in task.compose.services.items()}
    except (OSError, ValueError) as error:
        raise InputError(str(error)) from None
    limits = "cpus", "memory_mb", "storage_mb", "build_timeout", "agent_timeout", "test_timeout"
    given = {key: value for key in limits if (value := getattr(settings, key))}
    compose = task.compose.model_copy(update={"services": services})
    compose.check_copies()
    return replace(task, compose=compose, network=task.network and settings.network, **given)


def _bench(name: str, folder: Path, settings: Settings) -> TerminalTask:
    spec = parse(_Bench, read_data(folder / "task.yaml"), "task.yaml")
    data = _compose_data(folder, settings) or {"services": {"client": {"build": ".", "command": IDLE}}}
    compose = parse(Compose, data, "its Compose file")
    return TerminalTask(
        name,
        folder,
        harbor=False,
        instruction=spec.instruction.strip(),
        compose=compose,
        main=next((key for key, service in compose.services.items() if service.container_name == _CLIENT), "client"),
        memory_mb=max(TerminalTask.memory_mb, *map(_memory_of, data["services"].values()), 0),
        agent_timeout=spec.max_agent_timeout_sec,
        test_timeout=4 * spec.max_test_timeout_sec,  # as in SETA: many episodes share the host
        same_shell=spec.run_tests_in_same_shell,
        verifier=Role(None if spec.run_tests_in_same_shell else "0", {"TEST_DIR": "/tests"}),
    )


def _memory_of(service: dict[str, Any]) -> int:
    """The megabytes that a service of a Compose file asks for, or 0."""
    value: Any = service
    for key in "deploy", "resources", "limits", "memory":
        value = value.get(key) if isinstance(value, dict) else None
    size = _megabytes(str(value or service.get("mem_limit")))
    return size if isinstance(size, int) else 0


def _harbor(name: str, folder: Path, settings: Settings) -> TerminalTask:
    spec = parse(_Harbor, read_data(folder / "task.toml"), "task.toml")
    box, home = spec.environment, folder / "environment"
    usual = box.network_mode if box.allow_internet else "none"
    online = {(phase.network_mode or usual) == "public" for phase in (spec.agent, spec.verifier)}
    unsupported = {
        "several steps": spec.steps,
        "GPUs": box.gpus,
        "MCP servers": box.mcp_servers,
        "a separate verifier": spec.verifier.environment is not None or spec.verifier.environment_mode == "separate",
        "a network for only one of agent and verifier": len(online) > 1 and settings.network,
    }
    if feature := next((what for what, asked in unsupported.items() if asked), None):
        raise InputError(f"tasks with {feature} are not supported")
    variables = fill_templates(box.env, settings.variables)
    data = _compose_data(home, settings, variables | {"PREBUILT_IMAGE_NAME": box.docker_image or ""}) or {}
    buildable = (home / "Dockerfile").exists()
    if box.docker_image and not (data or buildable) and any(home.glob("*")):  # Harbor copies these into the image
        if not box.workdir:
            raise InputError("environment/ holds files for the image, but task.toml names no workdir for them")
        data = {"services": {"main": {"volumes": [f".:{box.workdir}"]}}}
    if isinstance(data, dict) and isinstance(services := data.setdefault("services", {}), dict):
        own = services.get("main") or {}
        if isinstance(own, dict):  # the file only adds to the harness's own service
            source = {"build": "."} if buildable or "image" not in own else {}
            source = {"image": box.docker_image} if box.docker_image else source
            ready = {"healthcheck": {"test": box.healthcheck.command}} if box.healthcheck else {}
            services["main"] = {"command": IDLE, "working_dir": box.workdir} | source | own | ready
    compose = parse(Compose, data, "its Compose file")
    compose.services["main"].environment.update(variables)
    return TerminalTask(
        name,
        folder,
        harbor=True,
        instruction=_CANARY.sub("", read_text(folder / "instruction.md")).strip(),
        compose=compose,
        main="main",
        build_timeout=box.build_timeout_sec,
        agent_timeout=spec.agent.timeout_sec or TerminalTask.agent_timeout,
        test_timeout=spec.verifier.timeout_sec or TerminalTask.test_timeout,
        cpus=box.cpus,
        memory_mb=box.memory_mb,
        storage_mb=box.storage_mb,
        network=all(online),
        agent=Role(spec.agent.user),
        verifier=Role(
            spec.verifier.user, {"TEST_DIR": "/tests"} | fill_templates(spec.verifier.env, settings.variables)
        ),
        solver=Role(spec.agent.user, spec.solution.env),
    )


def _compose_data(folder: Path, settings: Settings, given: dict[str, str] | None = None) -> Any:
    file = next((folder / name for name in _COMPOSE_FILES if (folder / name).exists()), None)
    own = read_variables(read_text(folder / ".env")) if (folder / ".env").is_file() else {}
    return file and interpolate(read_data(file), own | (given or {}) | _VARIABLES | settings.variables)


def _confined(task: TerminalTask, service: Service, settings: Settings) -> Service:
    """The service with its paths made real, unless it reaches for the host."""
    home = task.folder / "environment" if task.harbor else task.folder

    def find(path: str | Path, what: str) -> Path:
        real = within(task.folder, home / re.sub("^~", "/", str(path)), f"{what} {path}")
        if not real.exists():
            raise InputError(f"there is no {real.relative_to(task.folder)}")
        return real

    if (service.privileged or service.cap_add) and not settings.privileged:
        raise InputError("it asks for privileges, with which a command may reach the host; `privileged` allows that")
    if build := service.build:
        context = find(build.context, "the build context")
        dockerfile = find(context / build.dockerfile, "the Dockerfile")
        build = build.model_copy(update={"context": str(context), "dockerfile": str(dockerfile)})
    mounts = []
    for mount in service.volumes:
        if mount.type == "bind" and not mount.source.startswith(_HOST_LOGS):
            source = find(mount.source or "/", "the mount")
            if any(source.is_relative_to(secret) or secret.is_relative_to(source) for secret in task.secrets):
                raise InputError(f"the mount {mount.source} would show the agent its tests or solution")
            mounts.append(mount.model_copy(update={"source": str(source)}))
        elif mount.type != "bind":
            mounts.append(mount)
    variables: dict[str, str] = {}
    for file in service.env_file:
        variables |= read_variables(read_text(find(file, "the env_file")))
    changes = {"build": build, "volumes": mounts, "environment": variables | service.environment}
    return service.model_copy(update=changes)
