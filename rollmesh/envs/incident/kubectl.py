"""The common part of kubectl, over a backend. The real program would give a model this host's files and plugins."""

import argparse
import json
import re
import shlex
from dataclasses import replace
from typing import Any, NoReturn

import yaml

from rollmesh.envs.incident import manifests, patches, views
from rollmesh.envs.incident.backend import Deployment, Namespace, Pod, Rejected
from rollmesh.envs.incident.services import NAMESPACES, QUOTA, Release
from rollmesh.envs.incident.writes import Operator

_SPELLINGS = {
    "pod": "po pod pods",
    "deployment": "deploy deployment deployments deployment.apps deployments.apps",
    "event": "ev event events",
    "quota": "quota resourcequota resourcequotas",
    "service": "svc service services",
    "namespace": "ns namespace namespaces",
}
_KINDS = {word: kind for kind, words in _SPELLINGS.items() for word in words.split()}
_VERBS = (
    "get, describe, logs, events, top, rollout history|status|undo|restart, set image|env|resources, scale, patch, "
    "delete pod|resourcequota"
)
_MOST_WORDS = 100
"""argparse's time grows with the square of the flags."""


class _Parser(argparse.ArgumentParser):
    def __init__(self) -> None:
        super().__init__(add_help=False, allow_abbrev=False)
        self.add_argument("words", nargs="*")
        for flags in ("-n --namespace", "-l --selector", "-o --output", "-p --patch", "--limits", "--requests"):
            self.add_argument(*flags.split())
        for flags in ("-c --container", "--sort-by", "--since", "--timeout", "--grace-period"):  # of no consequence
            self.add_argument(*flags.split())
        for flag in ("--replicas", "--tail", "--revision", "--to-revision"):
            self.add_argument(flag, type=int)
        for flags in ("-A --all-namespaces", "--all", "--previous", "--force"):
            self.add_argument(*flags.split(), action="store_true")
        self.add_argument("--type", choices=["strategic", "merge", "json"], default="strategic")

    def error(self, message: str) -> NoReturn:
        raise Rejected(message[:200])


async def kubectl(operator: Operator, command: str) -> str:
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise Rejected(str(error)) from None
    if len(words) > _MOST_WORDS:
        raise Rejected(f"a command has {_MOST_WORDS} words at most")
    if {"|", "&&", ";", ">"} & set(words):
        raise Rejected("there is no shell: give one kubectl command")
    if "logs" in words:
        words = ["--previous" if word == "-p" else word for word in words]
    flags = _Parser().parse_intermixed_args(words[1:] if words[:1] == ["kubectl"] else words)
    if any(value == [] for flag, value in vars(flags).items() if flag != "words"):  # argparse's reading of --flag=--
        raise Rejected("-- is no value for a flag")
    if flags.namespace is not None and not re.fullmatch(r"[a-z0-9][a-z0-9-]{0,62}", flags.namespace):
        raise Rejected(f"{flags.namespace!r:.60} is no name of a namespace")
    if flags.namespace not in (None, *NAMESPACES):  # a cluster may grant every service account rights there
        raise Rejected(f'access is forbidden: the responder has no rights in the namespace "{flags.namespace}"')
    names = (flags.namespace,) if flags.namespace and not flags.all_namespaces else NAMESPACES
    return await _Command(operator, flags, [await operator.backend.look(name) for name in names]).run()


class _Command:
    def __init__(self, operator: Operator, flags: argparse.Namespace, spaces: list[Namespace]) -> None:
        self.operator, self.backend, self.flags, self.spaces = operator, operator.backend, flags, spaces
        self.deployments = {name: deployment for space in spaces for name, deployment in space.deployments.items()}

    async def run(self) -> str:
        match self.flags.words:
            case ["get" | "describe" as verb, *words]:
                return await self._read(verb, *_target(words)[:2])
            case ["events"]:
                return await self._read("get", "event", None)
            case ["logs", *words]:
                return await self._logs(words)
            case ["top", *_]:
                raise Rejected("Metrics API not available")
            case ["rollout", verb, *words]:
                return await self._rollout(verb, self._deployment(words)[0])
            case ["set", what, *words]:
                deployment, pairs = self._deployment(words)
                return await self.operator.change(deployment, release=self._set(what, deployment, pairs))
            case ["scale", *words] if self.flags.replicas is not None:
                return await self.operator.change(self._deployment(words)[0], replicas=self.flags.replicas)
            case ["patch", *words] if self.flags.patch:
                return await self._patch(words)
            case ["delete", *words]:
                return await self._delete(*_target(words))
            case ["scale" | "patch", *_]:
                raise Rejected("scale needs --replicas, and patch needs -p")
        raise Rejected(f"this kubectl has: {_VERBS}")

    async def _read(self, verb: str, kind: str, name: str | None) -> str:
        if kind == "namespace":
            return views.table("NAME", zip(NAMESPACES))
        if kind == "event":
            return views.events([event for space in self.spaces for event in await self.backend.events(space.name)])
        if kind == "quota":
            limited = [space for space in self.spaces if space.quota is not None and name in (None, QUOTA)]
            return views.table(
                "NAMESPACE NAME PODS", ((item.name, QUOTA, f"{len(item.pods)}/{item.quota}") for item in limited)
            )
        pods = self._pods(name if kind == "pod" else None)
        owners = [self.deployments[one] for one in dict.fromkeys(pod.service for pod in pods)]
        found = owners if kind == "pod" else self._deployments(name)
        if kind == "service":
            return views.table(
                "NAMESPACE NAME PORT ENDPOINTS", ((o.namespace, o.name, manifests.PORT, o.ready) for o in found)
            )
        if verb == "describe":
            parts = [
                views.description(
                    item, [pod for pod in item.pods if pod in pods], await self.backend.events(item.namespace)
                )
                for item in found
            ]
            return "\n\n".join(parts) or "No resources found."
        if (form := self.flags.output) in (None, "wide"):
            return views.pods(pods) if kind == "pod" else views.deployments(found)
        if form not in ("yaml", "json") or kind == "pod" or len(found) != 1:
            raise Rejected("-o takes yaml or json, for one deployment")
        shown = manifests.shown(found[0])
        return json.dumps(shown) if form == "json" else yaml.safe_dump(shown, sort_keys=False, default_flow_style=None)

    async def _logs(self, words: list[str]) -> str:
        kind, name, _ = _target(words) if words and "/" in words[0] else ("pod", next(iter(words), None), [])
        if not (name or self.flags.selector):
            raise Rejected("logs needs a pod, deployment/NAME or -l app=NAME")
        pods = (
            self._pods(name)
            if kind == "pod"
            else [pod for deployment in self._deployments(name) for pod in deployment.pods]
        )
        lines = await views.logs(self.backend, pods, previous=self.flags.previous)
        return "\n".join(lines[-self.flags.tail :] if (self.flags.tail or 0) > 0 else lines)

    async def _rollout(self, verb: str, deployment: Deployment) -> str:
        if verb == "undo":
            return await self.operator.rollback(deployment, self.flags.to_revision)
        if verb == "restart":
            return await self.operator.restart(deployment)
        if verb == "status":
            return f"{deployment.name}: {deployment.ready} of {deployment.replicas} replicas are available"
        if verb != "history":
            raise Rejected("rollout has history, status, undo and restart")
        if not (revision := self.flags.revision):
            return views.history(deployment)
        if revision not in deployment.history:
            raise Rejected(f"{deployment.name} has no revision {revision}")
        return "\n".join(views.template(deployment.history[revision]))

    def _set(self, what: str, deployment: Deployment, words: list[str]) -> Release:
        release = deployment.release
        if what == "env" and words:
            return release.with_env(_pairs(words))
        if what == "image" and len(pairs := _pairs(words)) == 1:
            if not pairs.keys() <= {deployment.name, "*"}:
                raise Rejected(f"the container's name is {deployment.name}")
            return replace(release, image=next(iter(pairs.values())))
        if what == "resources" and (self.flags.limits or self.flags.requests):
            for field, text in (("memory_limit", self.flags.limits), ("memory_request", self.flags.requests)):
                for resource, amount in _pairs(text.split(",") if text else []).items():
                    if resource != "memory":
                        raise Rejected("only memory can be set")
                    changes: dict[str, Any] = {field: manifests.mebibytes(amount)}
                    release = replace(release, **changes)
            return release
        raise Rejected("set takes env NAME=VALUE, image CONTAINER=IMAGE, or resources with --limits or --requests")

    async def _patch(self, words: list[str]) -> str:
        kind, name, _ = _target(words)
        patch = self.flags.patch, self.flags.type
        if kind == "quota":
            now = next((space.quota for space in self.spaces if space.quota is not None), 0)
            return await self._set_quota(name, patches.quota_pods(now, *patch))
        deployment = self._deployment(words)[0]
        return await self.operator.change(deployment, **patches.deployment_changes(deployment, *patch))

    async def _delete(self, kind: str, name: str | None, more: list[str]) -> str:
        if kind not in ("pod", "quota"):
            raise Rejected("only pods and resource quotas may be deleted")
        if not (name or self.flags.selector or self.flags.all):
            raise Rejected("delete needs a name, -l or --all")
        if kind == "quota":
            return await self._set_quota(name or QUOTA, None)
        pods = dict.fromkeys(pod for item in (name, *more) for pod in self._pods(item))
        return "\n".join([await self.operator.delete_pod(pod) for pod in pods]) or "No resources found."

    async def _set_quota(self, name: str | None, pods: int | None) -> str:
        return await self.operator.set_quota(name or "", pods, tuple(space.name for space in self.spaces))

    def _deployment(self, words: list[str]) -> tuple[Deployment, list[str]]:
        kind, name, rest = _target(words)
        if kind != "deployment" or not name or any("=" not in word for word in rest):
            raise Rejected("name one deployment, as deployment/NAME, and any values as NAME=VALUE")
        return self._deployments(name)[0], rest

    def _deployments(self, name: str | None) -> list[Deployment]:
        selector = self.flags.selector
        if selector and not re.fullmatch(r"app=[\w-]+", selector):
            raise Rejected("-l takes app=NAME")
        found = [deployment for deployment in self.deployments.values() if name in (None, deployment.name)]
        found = [item for item in found if not selector or selector == f"app={item.name}"]
        if name and not found:
            raise Rejected(f'deployment "{name:.60}" not found')
        return found

    def _pods(self, name: str | None) -> list[Pod]:
        """A service's name stands for its pods."""
        found = [
            pod
            for deployment in self._deployments(None)
            for pod in deployment.pods
            if name in (None, pod.name, pod.service)
        ]
        if name and not found:
            raise Rejected(f'pod "{name:.60}" not found')
        return found


def _target(words: list[str]) -> tuple[str, str | None, list[str]]:
    """The kind, the name and what follows, from `kind/name` or `kind name`."""
    kind, name, *rest = [*words[0].split("/", 1), *words[1:], ""] if words else ["", ""]
    if kind.lower() not in _KINDS:
        raise Rejected("the resources here are pods, deployments, services, events, resourcequotas and namespaces")
    return _KINDS[kind.lower()], name or None, rest[:-1]


def _pairs(words: list[str]) -> dict[str, str]:
    return {name: value for name, _, value in (word.partition("=") for word in words)}
