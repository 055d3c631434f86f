"""Releases as Kubernetes objects, and back."""

import math
import re
from collections.abc import Mapping
from importlib.resources import files
from typing import Any

from rollmesh.envs.incident.backend import Deployment, Rejected
from rollmesh.envs.incident.services import (
    LIVENESS_PATH,
    NAMESPACES,
    QUOTA,
    SECRET,
    STORE_HOSTS,
    Release,
    SecretKey,
    Service,
)

Object = dict[str, Any]

PORT = 8080
LABELS = {"app.kubernetes.io/managed-by": "rollmesh"}
RESPONDER = "responder"
_BYTES = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}
_FILES = {
    "start": "start.sh",
    "api": "www/cgi-bin/api",
    "ok": f"www{LIVENESS_PATH}",
    "payments": "store/payments",
    "stock": "store/stock",
}


def mebibytes(quantity: Any) -> int:
    if not (match := re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]{1,3})?)(|k|M|G|Ki|Mi|Gi)", str(quantity))):
        raise Rejected(f"{quantity!r:.40} is not an amount of memory, such as 128Mi")
    return math.ceil(float(match[1]) * _BYTES[match[2]] / 2**20)


def container(name: str, release: Release) -> Object:
    """The part of a container that the responder sees."""

    def source(value: str | SecretKey) -> Object:
        if isinstance(value, SecretKey):
            return {"valueFrom": {"secretKeyRef": {"name": SECRET, "key": value.key}}}
        return {"value": value}

    probe = {"path": release.liveness_path, "port": PORT}
    return {
        "name": name,
        "image": release.image,
        "command": list(release.command),
        "env": [{"name": variable, **source(value)} for variable, value in release.env.items()],
        "resources": {
            "requests": {"memory": f"{release.memory_request}Mi"},
            "limits": {"memory": f"{release.memory_limit}Mi"},
        },
        "livenessProbe": {"httpGet": probe, "periodSeconds": 2, "timeoutSeconds": 10, "failureThreshold": 2},
    }


def release_of(workload: Mapping[str, Any]) -> Release:
    """Of a deployment or a replica set."""
    found = workload["spec"]["template"]["spec"]["containers"][0]
    env = {
        variable["name"]: variable["value"]
        if "value" in variable
        else SecretKey(variable["valueFrom"]["secretKeyRef"]["key"])
        for variable in found.get("env", [])
    }
    request, limit = (mebibytes(found["resources"][side]["memory"]) for side in ("requests", "limits"))
    return Release(
        found["image"], tuple(found["command"]), env, request, limit, found["livenessProbe"]["httpGet"]["path"]
    )


def shown(deployment: Deployment) -> Object:
    """What the responder gets with `-o yaml`, and what it patches."""
    template = {"spec": {"containers": [container(deployment.name, deployment.release)]}}
    return _object(
        "apps/v1", "Deployment", deployment.name, spec={"replicas": deployment.replicas, "template": template}
    )


def whole_container(name: str, release: Release) -> Object:
    return container(name, release) | {
        "imagePullPolicy": "IfNotPresent",
        "startupProbe": {"tcpSocket": {"port": PORT}, "periodSeconds": 1, "failureThreshold": 300},
        "volumeMounts": [{"name": "app", "mountPath": "/app"}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }


def deployment(service: Service, release: Release, addresses: Mapping[str, str]) -> Object:
    """`addresses` are the services' cluster IPs. As host aliases they need no DNS, and are all that a pod can name."""
    hosts = {name: addresses[name] for name in service.calls} | dict.fromkeys(STORE_HOSTS, "127.0.0.1")
    items = [{"key": key, "path": path} for key, path in _FILES.items()]
    pod = {
        "containers": [whole_container(service.name, release)],
        "volumes": [{"name": "app", "configMap": {"name": "app", "items": items, "defaultMode": 0o555}}],
        "hostAliases": [{"ip": address, "hostnames": [name]} for name, address in hosts.items()],
        "dnsPolicy": "Default",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 5,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    spec = {
        "replicas": 1,
        "strategy": {"type": "Recreate"},  # a rolling update would leave the old pod serving, and nothing broken
        "revisionHistoryLimit": 1000,
        "selector": {"matchLabels": {"app": service.name}},
        "template": {"metadata": {"labels": {"app": service.name}}, "spec": pod},
    }
    return _object("apps/v1", "Deployment", service.name, spec=spec)


def service(name: str) -> Object:
    return _object("v1", "Service", name, spec={"selector": {"app": name}, "ports": [{"port": PORT}]})


def quota(pods: int) -> Object:
    return _object("v1", "ResourceQuota", QUOTA, spec={"hard": {"pods": str(pods)}})


def namespace(name: str, annotations: Mapping[str, str]) -> Object:
    labels = LABELS | {"pod-security.kubernetes.io/enforce": "restricted"}
    return _object("v1", "Namespace", name) | {"metadata": {"name": name, "labels": labels, "annotations": annotations}}


def furniture(keys: Mapping[str, str]) -> list[Object]:
    """What each namespace holds beside its services: their code, their keys, and the responder's rights."""
    scripts = {name: (files(__package__) / "app" / f"{name}.sh").read_text() for name in ("start", "api")}
    rules = [
        {"apiGroups": [""], "resources": ["pods", "pods/log", "events", "resourcequotas"], "verbs": ["get", "list"]},
        {"apiGroups": [""], "resources": ["pods"], "verbs": ["delete"]},
        {"apiGroups": [""], "resources": ["resourcequotas"], "resourceNames": [QUOTA], "verbs": ["patch", "delete"]},
        {"apiGroups": ["apps"], "resources": ["deployments", "replicasets"], "verbs": ["get", "list"]},
        {"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["patch"]},
    ]
    rbac = "rbac.authorization.k8s.io"
    return [
        _object(
            "v1", "ConfigMap", "app", data=scripts | {"ok": "ok", "payments": "payments ready", "stock": "stock ready"}
        ),
        _object("v1", "Secret", SECRET, stringData=keys),
        _object("v1", "ServiceAccount", RESPONDER),
        _object(f"{rbac}/v1", "Role", RESPONDER, rules=rules),
        _object(
            f"{rbac}/v1",
            "RoleBinding",
            RESPONDER,
            roleRef={"apiGroup": rbac, "kind": "Role", "name": RESPONDER},
            subjects=[{"kind": "ServiceAccount", "name": RESPONDER, "namespace": NAMESPACES[0]}],
        ),
    ]


def _object(version: str, kind: str, name: str, **fields: Any) -> Object:
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": dict(LABELS)}, **fields}
