"""OpenAdapt's evaluate server, on port 5050. Like the original it works through the in-VM server, overlooks that
server's errors, skips most post-steps and scores what it does not know as 0."""

import json
import traceback
from collections.abc import Callable
from typing import Any

from rollmesh.envs.waa.practice import tasks
from rollmesh.envs.waa.practice.script import Refused, sleep
from rollmesh.envs.waa.practice.tasks import Json
from rollmesh.envs.waa.practice.wire import Reply, WireRequest

# A step's type: the in-VM route that does it, and the parameter that it cannot do without.
STEPS = {
    "launch": ("/setup/launch", "command"),
    "execute": ("/setup/execute", "command"),
    "command": ("/setup/execute", "command"),
    "open": ("/setup/open_file", "path"),
    "activate_window": ("/setup/activate_window", "window_name"),
    "create_folder": ("/setup/create_folder", "path"),
    "recycle_file": ("/setup/recycle", "path"),
}
POST_STEPS = ("sleep", "activate_window", "open")


class EvaluateApi:
    def __init__(self, vm: Callable[[WireRequest], Reply]) -> None:
        self._vm = vm

    def __call__(self, request: WireRequest) -> Reply:
        try:
            match request.method, request.path.split("/")[1:]:
                case "GET", ["probe"]:
                    return 200, {"status": "ok", "service": "evaluate_server"}
                case "GET", ["task", task_id]:
                    task = tasks.find(task_id)
                    return (200, task) if task else (404, {"error": f"Task {task_id} not found"})
                case "POST", ["setup"]:
                    results = [self._step(step) for step in request.json.get("config", [])]
                    failed = any(result["status"] == "error" for result in results)
                    return 422 if failed else 200, {"status": "error" if failed else "ok", "results": results}
                case "POST", ["evaluate"]:
                    return self._evaluate(request.json)
        except Exception as error:
            return 500, _verdict(0, f"Error: {error}") | {"traceback": traceback.format_exc()}
        return 404, "Not Found"

    def _step(self, step: Json) -> Json:
        kind, parameters = step.get("type"), step.get("parameters", {})
        try:
            if kind == "sleep":
                sleep(parameters.get("seconds", 1))
            elif kind == "download":
                raise Refused("downloads")
            elif kind in STEPS:
                path, needed = STEPS[kind]
                if needed not in parameters:
                    raise TypeError(f"_setup_{kind}() missing 1 required positional argument: {needed!r}")
                self._post(path, parameters)
            else:
                return {"type": kind, "status": "skipped"}
        except Exception as error:
            return {"type": kind, "status": "error", "error": str(error)}
        return {"type": kind, "status": "ok"}

    def _evaluate(self, task: Json) -> Reply:
        if not task:
            return 400, {"error": "No task config"}
        if not (evaluator := task.get("evaluator")):
            return 200, _verdict(0, "No evaluator config")
        for step in evaluator.get("postconfig", []):
            if step.get("type") in POST_STEPS:
                self._step(step)
        parts = [evaluator.get(key, {}) for key in ("func", "result", "expected")]
        checks = zip(*parts, strict=True) if isinstance(parts[0], list) else [parts]
        score = (max if evaluator.get("conj") == "or" else min)(self._check(*check) for check in checks)
        return 200, _verdict(score, f"Score: {score:.2f}")

    def _check(self, metric: str, result: Json, expected: Json) -> bool:
        if result.get("type") != "vm_command_line" or metric != "exact_match":
            return False
        status, reply = self._post("/execute", result)
        return status == 200 and reply["output"] == expected.get("rules", {}).get("expected")

    def _post(self, path: str, body: Json) -> tuple[int, Any]:
        return self._vm(WireRequest("POST", path, {}, json.dumps(body).encode()))


def _verdict(score: float, reason: str) -> Json:
    return {"success": score >= 1, "score": float(score), "reason": reason}
