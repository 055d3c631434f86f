"""The plans, scheduled by Ray on logical GPUs. The models compute on the CPU."""

import os
import signal
import time

import pytest

from tests.support.cards import path_with_cards
from tests.support.commands import LOOPBACK, Cluster, head_variables, ray_scratch, rows_of
from tests.support.local import tiny_run
from tests.support.processes import titled
from tests.support.remote import Child

pytestmark = [pytest.mark.slow, pytest.mark.extended]


def gpus_in_use(address):
    os.environ.update(LOOPBACK)
    import ray

    with ray.init(address):
        return ray.cluster_resources()["GPU"] - ray.available_resources().get("GPU", 0)


@pytest.mark.parametrize(
    ("gpus", "replicas", "workers", "said"), [(1, 1, 1, "on 1 GPU(s), taking turns"), (4, 2, 2, "on 4 GPU(s), with")]
)
def test_training_on_one_node(tiny, tmp_path, gpus, replicas, workers, said):
    sizes = [f"engine.replicas={replicas}", f"learner.workers={workers}", "run.steps=100000"]
    with Cluster().started(gpus) as cluster, cluster.train(*tiny_run(tiny, tmp_path), *sizes) as command:
        command.wait_to_say("eval parity at step 4")
        with Child() as child:
            assert child.submit(gpus_in_use, cluster.address).result() == gpus
            command.process.send_signal(signal.SIGTERM)
            assert command.status() == 1
            cluster.wait_until_clean()
            assert child.submit(gpus_in_use, cluster.address).result() == 0
        assert said in command.output
    assert max(row["train/logprob_gap"] for row in rows_of(tmp_path / "run")[1:]) < 1e-4


def test_the_learner_gets_the_budget_that_fits_the_clusters_card(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", path_with_cards(tmp_path, {"Display": 4096, "NVIDIA A10G": 23028}))
    settings = *tiny_run(tiny, tmp_path), "engine.name=transformers", "run.steps=1", "learner.token_budget=null"
    with Cluster().started(gpus=1) as cluster, cluster.train(*settings) as command:
        command.wait_to_say("memory checked on 1 x NVIDIA A10G (22.0 GiB usable)")
        assert command.status() == 0
    assert rows_of(tmp_path / "run")[-1]["train/token_budget"] == 32768


def test_a_colocated_replica_that_dies_comes_back(tiny, tmp_path):
    settings = *tiny_run(tiny, tmp_path), "engine.name=transformers", "run.steps=100000", "eval.every=0"
    with Cluster().started(gpus=1) as cluster, cluster.train(*settings) as command:
        command.wait_to_say("taking turns")
        command.wait_to_say(" 1/100000")
        for _ in range(2):
            (replica,) = titled(cluster.processes(), ":Policy")
            replica.kill()
            later = len(rows_of(tmp_path / "run")) + 3
            command.wait_until(lambda later=later: len(rows_of(tmp_path / "run")) >= later)
    assert max(row.get("train/logprob_gap", 0) for row in rows_of(tmp_path / "run")) < 1e-4


SQUATTERS = []


def take_the_next_free_gpu(address):
    os.environ.update(LOOPBACK)
    import ray

    ray.init(address, ignore_reinit_error=True)
    SQUATTERS.append(ray.remote(num_gpus=1, num_cpus=0)(type("Squatter", (), {})).remote())
    time.sleep(3)


def test_a_run_goes_on_with_fewer_workers_and_replicas_where_their_gpus_are_gone(tiny, tmp_path):
    settings = *tiny_run(tiny, tmp_path), "engine.replicas=2", "learner.workers=2", "run.steps=100000"
    with (
        Cluster().started(gpus=4) as cluster,
        cluster.train(*settings, "eval.every=0", "faults.patience=3") as command,
        Child() as child,
    ):
        command.wait_to_say(" 1/100000")
        for part, said in ("RayTrainWorker", "and 1 Learner worker(s) on 3 GPU(s)"), (":Policy", "with 1 replica(s)"):
            child.submit(take_the_next_free_gpu, cluster.address).result()
            titled(cluster.processes(), part)[-1].kill()
            command.wait_to_say(said)
            command.wait_to_say(f" {len(rows_of(tmp_path / 'run')) + 3}/100000")
    rows = rows_of(tmp_path / "run")
    assert rows[-1]["train/logprob_gap"] < 1e-4 and not any(row["rollout/faults"] for row in rows)


def start_two_nodes(scratch):
    """`ray start` refuses to join a cluster that is on loopback."""
    os.environ.update(head_variables(scratch), RAY_TMPDIR=scratch)
    from ray import cluster_utils

    node = {"num_cpus": 2, "num_gpus": 8, "node_ip_address": "127.0.0.1", "include_dashboard": False}
    cluster = cluster_utils.Cluster(initialize_head=True, head_node_args=node)
    cluster.add_node(**node)
    return cluster.address


def place(address, overrides):
    """Deploys the real Policy. Sixteen Train workers would not fit here, so light actors take their GPUs."""
    os.environ.update(LOOPBACK)
    import ray
    from ray import serve

    from rollmesh.actors.common import this_node
    from rollmesh.cluster.plan import CPU_RESERVATION, cluster_nodes, make_plan
    from rollmesh.cluster.serve_app import ServeApp
    from rollmesh.config import load_config
    from rollmesh.models.info import stand_in_model
    from rollmesh.serve.env_proxy import share_runtime_env

    @ray.remote(num_gpus=1, num_cpus=CPU_RESERVATION)
    class Worker:
        def where(self):
            return ray.get_runtime_context().get_node_id(), str(ray.get_gpu_ids()[0])

    def start_workers():
        workers.extend(Worker.remote() for _ in range(plan.workers))
        return ray.get([worker.where.remote() for worker in workers], timeout=120)

    with ray.init(address):
        plan, workers = make_plan(load_config([], overrides), cluster_nodes(), training=True), []
        config = load_config([], ["engine.name=scripted", "engine.replies=[x]"])
        taken = start_workers() if plan.placement == "colocated" else []
        sites = plan.sites(taken)
        app = ServeApp("placed", config, stand_in_model(config.model), {}, None, share_runtime_env(), this_node(), "")
        app.deploy(sites)
        taken = taken or start_workers()
        controller = serve.context._get_global_client()
        deployments = controller.get_serve_details()["applications"]["placed"]["deployments"]
        nodes = [deployments[site.name]["replicas"][0]["node_id"] for site in sites]
        serve.delete("placed")
        return plan.placement, sites, nodes, taken


def test_two_nodes_of_eight():
    with ray_scratch() as scratch, Child() as child:
        address = child.submit(start_two_nodes, scratch).result()
        sizes = ["engine.replicas=2", "engine.tensor_parallel=4", "learner.workers=8"]
        placement, sites, nodes, taken = child.submit(place, address, sizes).result()
        assert (placement, len(set(taken))) == ("apart", 8)
        for node in nodes:
            assert 4 * nodes.count(node) + sum(node == other for other, _ in taken) == 8

        sizes = ["engine.replicas=2", "engine.tensor_parallel=8", "learner.workers=16"]
        placement, sites, nodes, taken = child.submit(place, address, sizes).result()
        assert (placement, len(set(nodes))) == ("colocated", 2)
        borrowed = [(node, device) for site, node in zip(sites, nodes, strict=True) for device in site.devices]
        assert sorted(borrowed) == sorted(taken)
