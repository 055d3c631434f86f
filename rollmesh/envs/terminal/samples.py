"""Writes the tasks of samples.yaml out as folders, in either format."""

import hashlib
import os
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

SAMPLES = {"samples": False, "samples:terminal-bench": False, "samples:harbor": True}
"""What a path may say -> whether it means Harbor's format."""
BASE_IMAGE = "busybox:1.37"
_SOURCE = Path(__file__).with_suffix(".yaml")


def sample_folder(harbor: bool) -> Path:
    version = hashlib.sha256(_SOURCE.read_bytes() + Path(__file__).read_bytes()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rollmesh", f"samples-{version}")
    if not (folder := cache / ("harbor" if harbor else "terminal-bench")).exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            source = yaml.safe_load(_SOURCE.read_text())
            for name, task in source["tasks"].items():
                write_task(Path(scratch, "tasks", name), task, harbor)
            with suppress(OSError):  # another process was quicker
                Path(scratch, "tasks").rename(folder)
    return folder.resolve()


def write_task(folder: Path, task: dict[str, Any], harbor: bool) -> None:
    """`task` is an entry of samples.yaml, which explains its keys."""
    build = {
        "Dockerfile": f"FROM {BASE_IMAGE}\nWORKDIR /app\nCOPY setup.sh /\nRUN sh -e /setup.sh && rm /setup.sh\n",
        "setup.sh": task.get("setup", ""),
    }
    # The sandbox has no Python, so the checks are shell, and report as pytest does.
    tests = {f"tests/checks/test_{name}.sh": check + "\n" for name, check in task["checks"].items()}
    script = """#!/bin/sh
echo '=== short test summary info ==='
passed=0 total=0
for check in /tests/checks/test_*.sh; do
  total=$((total + 1)) verdict=FAILED
  if (cd /app && timeout 10 sh -e "$check") >/dev/null 2>&1; then passed=$((passed + 1)) verdict=PASSED; fi
  echo "$verdict ${check#/tests/}"
done
"""
    main: dict[str, Any] = {"depends_on": {name: {"condition": "service_healthy"} for name in task.get("services", {})}}
    if harbor:
        files = {f"environment/{name}": text for name, text in build.items()} | {
            "task.toml": 'schema_version = "1.4"\n\n[agent]\ntimeout_sec = 120\n\n[verifier]\ntimeout_sec = 120\n',
            "instruction.md": task["instruction"],
            "solution/solve.sh": task["solution"],
            "tests/test.sh": script + 'awk "BEGIN { print $passed / $total }" > /logs/verifier/reward.txt\n',
        }
        if services := task.get("services"):
            files["environment/docker-compose.yaml"] = yaml.safe_dump({"services": {"main": main} | services})
    else:
        main |= {
            "build": {"dockerfile": "Dockerfile"},
            "image": "${T_BENCH_TASK_DOCKER_CLIENT_IMAGE_NAME}",
            "container_name": "${T_BENCH_TASK_DOCKER_CLIENT_CONTAINER_NAME}",
            "command": ["sh", "-c", "sleep infinity"],
            "environment": ["TEST_DIR=${T_BENCH_TEST_DIR}"],
            "volumes": ["${T_BENCH_TASK_LOGS_PATH}:${T_BENCH_CONTAINER_LOGS_PATH}"],
        }
        spec = {"instruction": task["instruction"], "difficulty": "easy", "max_agent_timeout_sec": 120}
        files = build | {
            "task.yaml": yaml.safe_dump(spec),
            "docker-compose.yaml": yaml.safe_dump({"services": {"client": main} | task.get("services", {})}),
            "solution.sh": task["solution"],
            "run-tests.sh": script,
        }
    for name, text in (files | tests).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
