"""`kubectl patch`, applied here so that its result can be checked before any of it reaches a cluster."""

import copy
from typing import Any

import yaml

from rollmesh.envs.incident import manifests
from rollmesh.envs.incident.backend import Deployment, Rejected
from rollmesh.envs.incident.manifests import Object

_MAX_BRACKETS = 200
_MALFORMED = LookupError, TypeError, ValueError, OverflowError, AttributeError, RecursionError, yaml.YAMLError


def deployment_changes(deployment: Deployment, patch: str, kind: str) -> dict[str, Any]:
    problem = "a patch may set replicas, and the container's image, command, env values, memory and liveness path"
    patched = _patched(manifests.shown(deployment), patch, kind)
    try:
        replicas, release = patched["spec"]["replicas"], manifests.release_of(patched)
        resources = patched["spec"]["template"]["spec"]["containers"][0]["resources"]
        resources["requests"]["memory"] = f"{release.memory_request}Mi"
        resources["limits"]["memory"] = f"{release.memory_limit}Mi"
    except _MALFORMED:
        raise Rejected(problem) from None
    changed = Deployment(deployment.name, deployment.namespace, replicas, release, {}, ())
    if type(replicas) is not int or manifests.shown(changed) != patched:  # or it would be dropped without a word
        raise Rejected(problem)
    return {"replicas": replicas, "release": release}


def quota_pods(pods: int, patch: str, kind: str) -> int:
    patched = _patched(manifests.quota(pods), patch, kind)
    try:
        pods = int(str(patched["spec"]["hard"]["pods"]))
        patched["spec"]["hard"]["pods"] = str(pods)
        if 0 <= pods < 1000 and patched == manifests.quota(pods):
            return pods
    except _MALFORMED:
        pass
    raise Rejected("a patch may set spec.hard.pods, from 0 to 999")


def _patched(document: Object, text: str, kind: str) -> Any:
    document = copy.deepcopy(document)
    try:
        if text.count("[") + text.count("{") > _MAX_BRACKETS:  # YAML's scanner would take minutes over a full reply
            raise ValueError
        if any(isinstance(token, yaml.AliasToken) for token in yaml.scan(text)):  # it could expand to any size
            raise ValueError
        patch = yaml.safe_load(text)
        if kind != "json":
            return _merged(document, patch, by_name=kind == "strategic")
        for operation in patch:
            _apply(document, operation)
        return document
    except _MALFORMED:
        raise Rejected(f"-p holds no {kind} patch that fits the object") from None


def _merged(old: Any, patch: Any, by_name: bool) -> Any:
    if isinstance(old, dict) and isinstance(patch, dict):
        merged = old | {key: _merged(old.get(key), value, by_name) for key, value in patch.items()}
        return {key: value for key, value in merged.items() if value is not None}
    if by_name and isinstance(old, list) and old and isinstance(old[0], dict):
        before, after = ({item["name"]: item for item in side} for side in (old, patch))
        return list(_merged(before, after, by_name).values())
    return patch


def _apply(document: Any, operation: Object) -> None:
    _, *parents, last = operation["path"].split("/")
    for part in parents:
        document = document[int(part) if isinstance(document, list) else part]
    key = (len(document) if last == "-" else int(last)) if isinstance(document, list) else last
    if operation["op"] in ("remove", "replace"):
        del document[key]
    elif operation["op"] != "add":
        raise ValueError
    if operation["op"] != "remove":
        (document.insert if isinstance(document, list) else document.__setitem__)(key, operation["value"])
