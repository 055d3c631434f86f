"""A reply's action: incident-commander's `{action_type, params}`."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollmesh.config.explain import nearest
from rollmesh.harness.http_client import MAX_REPLY_CHARACTERS, TOO_LONG
from rollmesh.replies.reader import after_thoughts

POSTMORTEM = "submit_postmortem"
PARAMS = {
    "query_logs": "service filter_text? last_minutes?",
    "query_metrics": "promql",
    "get_service_dependencies": "service",
    "get_trace": "trace_id?",
    "rollback_deployment": "deployment",
    "restart_pods": "deployment",
    "scale_deployment": "deployment replicas",
    "apply_config_patch": "deployment env_var value",
    "delete_chaos_experiment": "experiment_name",
    "exec_kubectl": "command",
    POSTMORTEM: "root_cause timeline? mitigations? affected_services? recommended_followups?",
}
"""Those with a question mark may be left out."""

FORMAT = 'Reply with one JSON object: {"action_type": "...", "params": {...}}'
USAGE = "\n".join(f"{name}({', '.join(params.split())})" for name, params in PARAMS.items())
_NUMBERS = "replicas", "last_minutes"
_TRIES = 50


class InvalidAction(Exception):
    pass


@dataclass(frozen=True)
class Action:
    name: str
    params: Mapping[str, Any]

    def as_json(self) -> dict[str, Any]:
        return {"action_type": self.name, "params": dict(self.params)}


def parse_action(reply: str) -> Action:
    """The first action after any thoughts. Text around it, and parameters that it does not take, are ignored."""
    if len(reply) > MAX_REPLY_CHARACTERS:
        raise InvalidAction(TOO_LONG)
    found = _first_action(after_thoughts(reply))
    name, given = found["action_type"], found.get("params") or {}
    if not (isinstance(name, str) and name in PARAMS):
        raise InvalidAction(f"Unknown action_type {name!r:.40}{nearest(str(name)[:40], PARAMS)}")
    if not isinstance(given, dict):
        raise InvalidAction("params should be an object.")
    params = {}
    for param in PARAMS[name].split():
        if (value := given.get(key := param.rstrip("?"))) is not None:
            params[key] = _checked(name, key, value)
        elif key == param:
            raise InvalidAction(f"{name} needs params.{key}.")
    return Action(name, params)


def _first_action(text: str) -> dict[str, Any]:
    decoder = json.JSONDecoder()
    for opening in list(re.finditer(r'\{\s*"', text))[:_TRIES]:
        try:
            found = decoder.raw_decode(text, opening.start())[0]
        except (ValueError, RecursionError):
            continue
        if "action_type" in found:
            return dict(found)
    raise InvalidAction(FORMAT)


def _checked(name: str, key: str, value: Any) -> Any:
    if key in _NUMBERS:
        if not re.fullmatch(r"[0-9]{1,6}", str(value)):
            raise InvalidAction(f"params.{key} should be a whole number.")
        return int(value)
    if name == POSTMORTEM and isinstance(value, list) and all(isinstance(item, str) for item in value):
        return list(map(_text, value)) if key == "affected_services" else _text("; ".join(value))
    if not isinstance(value, str):
        raise InvalidAction(f"params.{key} should be text.")
    return [_text(value)] if key == "affected_services" else _text(value)


def _text(value: str) -> str:
    """JSON can spell half of a surrogate pair, which no encoder takes."""
    return value.encode(errors="replace").decode()
