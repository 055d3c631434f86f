"""A run on three hosts that share no disk, with its folder in S3."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from rollmesh import Observation
from tests.support import hosts
from tests.support.commands import ROOT, Cluster
from tests.support.local import tiny_run
from tests.support.namespaces import Namespaces, search_path
from tests.support.plugins import Parity
from tests.support.processes import family, titled
from tests.support.s3 import BUCKET, Cable, S3Server

pytestmark = [pytest.mark.slow, pytest.mark.extended]


class Talkative(Parity):
    async def reset(self, seed):
        print("a line from", os.uname().nodename, flush=True)
        return Observation("Go.")


def train_on_hosts(tiny, folder):
    """In a private network namespace."""
    url, cache = f"s3://{BUCKET}/hosts", folder / "cache"
    for new in cache, folder / "s3":
        new.mkdir()
    hosts.make_network()
    with ExitStack() as stack:
        s3 = stack.enter_context(S3Server(folder / "s3").started())
        os.environ.update(AWS_ENDPOINT_URL=Cable(s3.port, hosts.HEAD).url, ROLLMESH_CACHE_DIR=str(cache))
        cluster = stack.enter_context(Cluster(hosts.HEAD).started(cpus=0))
        others = [
            stack.enter_context(hosts.Host().started(cluster, [cluster.scratch, cache], gpus=1)) for _ in range(2)
        ]
        settings = [
            *tiny_run(tiny, folder),
            "learner.workers=2",
            "eval.every=0",
            f"run={{dir: '{url}', save_every: 1}}",
        ]
        settings += ["tasks.parity={env: tests.e2e.test_hosts:Talkative, placement: {resources: {CPU: 0.1}}}"]
        with cluster.train(*settings, "tasks.parity.placement.collectors=2", "run.steps=2") as command:
            command.wait_to_say("Policy ready")
            collectors = [len(titled(family(one.command.process.pid), "ray::Collector")) for one in others]
            assert collectors == [1, 1], collectors
            assert command.status() == 0
        objects = s3.contents(url)
        assert not list(cache.rglob("*.safetensors")) and not [name for name in objects if "/." in name]
        assert [
            name for name in objects if name.startswith("checkpoints/step-000002/optimizer") and "rank-00001" in name
        ]
        assert objects["logs/sessions.log"].count(b"a line from host") == 16
        assert b"differs from the stock model" in objects["logs/learner-1.log"]

        with cluster.train(*settings, "run.steps=3") as command:
            assert command.status() == 0 and f"resuming from {url}/checkpoints/step-000002" in command.output
        assert s3.contents(url)["logs/sessions.log"].count(b"a line from host") == 24


def test_collectors_spread_workers_save_to_the_bucket_and_all_logs_reach_the_run(tiny, tmp_path):
    with Namespaces(tmp_path) as inside:
        spaces = ["nsenter", f"--target={inside.pid}", "--net", "--mount", "--pid", f"--wd={ROOT}"]
        variables = os.environ | hosts.VARIABLES | {"PATH": search_path()}
        subprocess.run(
            [*spaces, sys.executable, "-m", __name__, tiny, tmp_path], env=variables, check=True, timeout=900
        )


if __name__ == "__main__":
    train_on_hosts(*map(Path, sys.argv[1:]))
