import pytest

from rollmesh.cluster.plan import Node, make_plan
from rollmesh.config import load_config
from rollmesh.errors import InputError

LAPTOP, ONE, FOUR, SIXTEEN = [Node(2)], [Node(8, 1)], [Node(32, 4)], [Node(4), Node(64, 8), Node(64, 8)]


def plan(nodes, replicas, width, workers, *more, training=True):
    sizes = [f"engine.replicas={replicas}", f"engine.tensor_parallel={width}", f"learner.workers={workers}"]
    return make_plan(load_config([], [*sizes, *more]), nodes, training)


@pytest.mark.parametrize(
    ("nodes", "replicas", "width", "workers", "placement"),
    [
        (LAPTOP, 2, 1, 2, "cpu"),
        (ONE, 1, 1, 1, "colocated"),
        (FOUR, 1, 1, 1, "apart"),
        (FOUR, 1, 2, 2, "apart"),
        (FOUR, 2, 2, 4, "colocated"),
        (SIXTEEN, 2, 4, 8, "apart"),
        (SIXTEEN, 2, 8, 16, "colocated"),
    ],
)
def test_gpus_are_shared_only_when_there_are_too_few(nodes, replicas, width, workers, placement):
    assert plan(nodes, replicas, width, workers).placement == placement


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((LAPTOP, 20, 1, 1), r"2\.1 in all, and the cluster can have 2"),
        ((LAPTOP, 1, 1, 1, "cluster.placement=colocated"), "the cluster can have none"),
        ((ONE, 1, 1, 2), "learner.workers must be from 1 to 1"),
        ((ONE, 1, 1, 1, "cluster.placement=apart"), "make 2"),
        ((FOUR, 3, 1, 2), "learner.workers must be from 3 to 4"),
        ((SIXTEEN, 1, 16, 16), "at most 8 on a node: room for 0"),
        ((SIXTEEN, 5, 3, 16), "room for 4"),
    ],
)
def test_what_can_never_be_scheduled_is_refused_with_the_arithmetic(arguments, message):
    with pytest.raises(InputError, match=message):
        plan(*arguments)


def test_evaluation_and_dry_runs_reserve_only_what_they_use():
    evaluation = plan(ONE, 1, 1, 8, training=False)
    assert (evaluation.workers, [site.gpus for site in evaluation.sites()]) == (0, [1])
    assert plan(ONE, 2, 1, 8, "engine.name=scripted", "engine.replies=[x]").describe() == "2 Policy replica(s) on CPUs"


def test_colocated_replicas_borrow_distinct_gpus_of_one_node():
    gpus = [("a", "3"), ("b", "0"), ("a", "5"), ("b", "1"), ("a", "6")]
    sites = plan(SIXTEEN, 2, 2, 5, "cluster.placement=colocated").sites(gpus)
    assert [(site.gpus, site.node, site.devices) for site in sites] == [(0, "a", ("3", "5")), (0, "b", ("0", "1"))]
    with pytest.raises(InputError, match=r"lie 3 \+ 2 by node"):
        plan(SIXTEEN, 1, 4, 5, "cluster.placement=colocated").sites(gpus)


def test_an_attached_run_reserves_nothing_for_the_policy():
    attached = plan(FOUR, 8, 2, 3, "engine.attach=a", "rollout.max_staleness=2")
    assert (attached.sites(), attached.describe()) == ([], "3 Learner worker(s) on 3 GPU(s)")
    for sampler in ("engine.attach=a", "engine.url=http://127.0.0.1"):
        config = load_config([], [sampler], training=False)
        assert make_plan(config, ONE, False, served_gpus=1).describe() == "the environments on CPUs"
    with pytest.raises(InputError, match=r"holds 1 GPU\(s\) and the Learner needs 1 of its own"):
        make_plan(load_config([], ["engine.attach=a"]), ONE, True, served_gpus=1)
