"""Ray's dashboard and its Prometheus endpoint, as their clients see them."""

import json
import os
import re
from collections import defaultdict

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.commands import ROOT
from tests.support.processes import wait_for

PREFIX = "ray_rollmesh_"
OF_TROUBLE = {"faults_total", "lease_wait_seconds_bucket", "machine_busy", "machine_use"}
"""What only a run with machines and faults exports."""


def charted():
    """The metrics that the Grafana dashboard queries."""
    dashboard = json.loads((ROOT / "cluster" / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    return set(re.findall(rf"{PREFIX}(\w+)", " ".join(queries)))


def _request(url):
    headers = {"Authorization": f"Bearer {os.environ['RAY_AUTH_TOKEN']}"}
    return httpx.get(url, headers=headers, timeout=60, trust_env=False).raise_for_status()


def get(url, path):
    return _request(url + path).json()


def metrics(url, run):
    """A run's values, summed over their other labels. Each queue has its own, as `queue_depth:lease`."""
    found = defaultdict(float)
    for family in text_string_to_metric_families(_request(url).text):
        for name, labels, value, *_ in family.samples:
            if name.startswith(PREFIX) and labels["run"] == run:
                found[name := name.removeprefix(PREFIX)] += value
                if "queue" in labels:
                    found[f"{name}:{labels['queue']}"] += value
    return dict(found)


def wait_for_metrics(url, run, names):
    return wait_for(lambda: (found := metrics(url, run)).keys() >= names and found, 60)


def check_names(url, run):
    """The Serve, Actors and Train pages all call the run by its name."""
    apps = get(url, "/api/serve/applications/")["applications"]
    (app,) = [name for name in apps if re.fullmatch(rf"rollmesh-{run}-\w{{6}}", name)]
    assert apps[app]["deployments"].keys() == {"Policy", "EnvProxy"}
    actors = get(url, "/logical/actors")["data"]["actors"].values()
    parts = {one["name"].removeprefix(app).split("-")[1] for one in actors if one["name"].startswith(app)}
    assert parts == {"Collector", "WeightStore", "LearnerLink", "Session"}
    assert app in [one["name"] for one in get(url, "/api/train/v2/runs/v1")["train_runs"]]
