"""The launcher file, the KubeRay manifests and the Dockerfile, as far as they can be checked without a cloud."""

import json
import os
import re
import shlex
import subprocess
import tomllib
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path

import jsonschema
import pytest
import yaml

from rollmesh.cluster.plan import Node, make_plan
from rollmesh.config import load_config
from rollmesh.errors import InputError
from tests.support.commands import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
LAUNCHER = yaml.safe_load((ROOT / "cluster/aws-g5.yaml").read_text())
DOCKERFILE = (ROOT / "cluster/Dockerfile").read_text()


@pytest.fixture(params=["kind", "eks"])
def job(request):
    documents = yaml.safe_load_all((ROOT / f"cluster/kuberay-{request.param}.yaml").read_text())
    return next(document for document in documents if document["kind"] == "RayJob")


@pytest.mark.parametrize("name", ["aws-g5", "aws-g5-4gpu"])
def test_a_launcher_file_fits_rays_schema(name):
    launcher = yaml.safe_load((ROOT / f"cluster/{name}.yaml").read_text())
    assert launcher["docker"] == LAUNCHER["docker"]
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(launcher, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({**launcher, "max_worker": 1}, schema)


def test_the_launchers_maximum_takes_a_plan_and_only_workers_are_spot():
    kinds = LAUNCHER["available_node_types"]
    assert [name for name, kind in kinds.items() if "InstanceMarketOptions" not in kind["node_config"]] == [
        LAUNCHER["head_node_type"]
    ]
    nodes = [
        Node(kind["resources"]["CPU"], kind["resources"].get("GPU", 0))
        for kind in kinds.values()
        for _ in range(min(kind.get("max_workers", 1), LAUNCHER["max_workers"]))
    ]
    assert make_plan(load_config([], ["engine.replicas=2", "learner.workers=2"]), nodes, True).placement == "apart"
    with pytest.raises(InputError, match="can have 4 GPU"):
        make_plan(load_config([], ["learner.workers=5"]), nodes, True)


def strict(schema):
    """Kubernetes drops a field that it does not know; here that is an error."""
    if isinstance(schema, list):
        return [strict(one) for one in schema]
    if not isinstance(schema, dict):
        return schema
    closed = schema.get("type") == "object" and "properties" in schema
    return {**({"additionalProperties": False} if closed else {}), **{key: strict(one) for key, one in schema.items()}}


@pytest.mark.skipif("KUBERAY_CRDS" not in os.environ, reason="KUBERAY_CRDS does not name a folder of KubeRay's CRDs")
def test_a_manifest_fits_kuberays_crd(job):
    crd = yaml.safe_load((Path(os.environ["KUBERAY_CRDS"]) / "ray.io_rayjobs.yaml").read_text())
    (served,) = (one for one in crd["spec"]["versions"] if f"{crd['spec']['group']}/{one['name']}" == job["apiVersion"])
    validator = jsonschema.Draft4Validator(strict(served["schema"]["openAPIV3Schema"]))
    validator.validate(job)
    job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["imag"] = "x"
    assert not validator.is_valid(job)


def test_a_manifests_command_resolves_fits_its_pods_and_outlives_them(job):
    program, command, *overrides = shlex.split(job["spec"]["entrypoint"])
    assert program in PROJECT["project"]["scripts"] and command == "train"
    config, cluster = load_config([], overrides, training=True), job["spec"]["rayClusterSpec"]
    nodes = []
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
        nodes += [Node(float(limits["cpu"]), limits.get("nvidia.com/gpu", 0))] * group.get("minReplicas", 1)
    assert make_plan(config, nodes, True).placement == ("apart" if config.engine.name == "vllm" else "cpu")

    head = cluster["headGroupSpec"]["template"]["spec"]
    lasting = {volume["name"] for volume in head["volumes"] if "persistentVolumeClaim" in volume}
    mounts = [f"{one['mountPath']}/" for one in head["containers"][0]["volumeMounts"] if one["name"] in lasting]
    assert config.run.dir.startswith(("s3://", *mounts))


def test_each_cloud_file_resubmits_a_dead_driver(job):
    assert job["spec"]["backoffLimit"] > 0
    for name in "aws-g5", "aws-g5-4gpu":
        ((target, source),) = yaml.safe_load((ROOT / f"cluster/{name}.yaml").read_text())["file_mounts"].items()
        assert (ROOT / source).is_file() and f"sh {target} rollmesh" in (ROOT / "docs/guides/clusters.md").read_text()


@pytest.mark.parametrize(
    ("kills", "last", "status", "tries"), [(2, 0, 0, 3), (0, 1, 1, 1), (1, 2, 2, 2), (99, 0, 137, 10)]
)
def test_the_script_runs_a_command_again_only_after_a_kill(tmp_path, kills, last, status, tries):
    driver = f"echo >> 'my tries'; [ $(wc -l < 'my tries') -gt {kills} ] && exit {last}; kill -9 $$"
    done = subprocess.run(["sh", ROOT / "cluster/resubmit.sh", "sh", "-c", driver], cwd=tmp_path, capture_output=True)
    assert (done.returncode, len((tmp_path / "my tries").read_text())) == (status, tries)


def test_versions_and_images_are_the_projects(job):
    assert job["spec"]["rayClusterSpec"]["rayVersion"] == version("ray")
    (image,) = set(re.findall(r'"image": "(.*?)"', json.dumps(job)))
    for name in (image, LAUNCHER["docker"]["image"]):
        assert name.removeprefix("your-account/") == f"rollmesh:{PROJECT['project']['version']}"


def test_the_image_gets_every_file_that_the_install_needs():
    ignored = (ROOT / ".dockerignore").read_text().splitlines()
    let_in = {line[1:] for line in ignored if line.startswith("!")}
    copied = {name.split("/")[0] for name in re.findall(r"^COPY (\w\S*)", DOCKERFILE, re.MULTILINE)}
    needed = {*PROJECT["tool"]["setuptools"]["package-dir"].values(), PROJECT["project"]["readme"], *copied}
    assert "*" in ignored and needed <= let_in and all((ROOT / name).exists() for name in let_in)
    extras = re.search(r"^ARG EXTRAS=(.*)", DOCKERFILE, re.MULTILINE)[1].split(",")
    assert {*extras} <= {*PROJECT["project"]["optional-dependencies"]}
