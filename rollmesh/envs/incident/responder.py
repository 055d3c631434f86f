"""A responder of fixed rules, for dry runs and tests. It knows only what a model would be shown."""

import json
from collections.abc import Generator
from typing import Any

from rollmesh.envs.incident.services import QUOTA, SERVICES

_SIGNS = {
    "exceeded quota": "resource_quota",
    "0 desired": "scale_zero",
    "Failed to pull": "image_pull",
    "is waiting to start": "image_pull",
    "statuscode: 404": "liveness_probe",
    "httpd: not found": "wrong_image_tag",
    "with 401": "secret_mismatch",
    "cannot reach the": "bad_config",
    # Not OOMKilled, which containerd sometimes fails to report. Last, since the kubelet too may kill a slow container.
    "(137)": "oom_kill",
}


def reply(action: str, **params: Any) -> str:
    return json.dumps({"action_type": action, "params": params})


def respond(alert: str) -> Generator[str, str, None]:
    """Yields each reply, and is sent what it led to."""
    name = next(name for name in SERVICES if name in alert)  # the others only depend on it
    seen = yield reply("exec_kubectl", command=f"kubectl describe deployment {name} -n {SERVICES[name].namespace}")
    seen += yield reply("query_logs", service=name)
    cause = next((cause for sign, cause in _SIGNS.items() if sign in seen), "crashloop")
    if cause == "resource_quota":
        repair = yield reply(
            "exec_kubectl", command=f"kubectl delete resourcequota {QUOTA} -n {SERVICES[name].namespace}"
        )
    elif cause == "scale_zero":
        repair = yield reply("scale_deployment", deployment=name, replicas=1)
    else:
        repair = yield reply("rollback_deployment", deployment=name)
    yield reply("submit_postmortem", root_cause=cause, affected_services=[name], mitigations=repair.splitlines()[0])
