"""Runs in a bucket of a real S3 server. A host is a folder of working copies."""

import asyncio
import json
import os
import re
import shutil
import signal
import time
import uuid
from pathlib import Path

import PIL.Image
import pytest
import torch
from safetensors.torch import load
from starlette.testclient import TestClient

import rollmesh
from rollmesh import Observation
from rollmesh.config import dump_config, load_config
from rollmesh.doctor.findings import Verdict
from rollmesh.doctor.host import check_run_folder
from rollmesh.driver.checkpoint_choice import as_path, run_of
from rollmesh.errors import InputError, RunError
from rollmesh.learner.saving import ShardWriter
from rollmesh.rollout.pass_rates import locate
from rollmesh.store.checkpoints import Checkpoint
from rollmesh.store.folder import RunFolder, find_checkpoint
from rollmesh.store.paths import run_dir, stored_config, unused, with_absolute_paths
from rollmesh.store.s3 import client, shards, upload, writer_lease
from rollmesh.store.s3.client import Bucket, shown, working_copy
from rollmesh.viewer import run_index
from rollmesh.viewer.app import make_app
from rollmesh.web.server import Access
from tests.support.commands import run
from tests.support.exporting import export
from tests.support.learning import distance, tensors
from tests.support.local import LocalMesh, tiny_run
from tests.support.processes import family, listening, wait_for
from tests.support.rig import Counter, Rig, configure
from tests.support.s3 import BUCKET, KEY, READER, SECRET, Cable, S3Server

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3")).started() as server:
        yield server


@pytest.fixture(autouse=True)
def host(s3, tmp_path, monkeypatch):
    """Moves to the host of this name. Unless a test says otherwise, a claim that is not released counts as dead."""

    def move(name):
        monkeypatch.setenv("ROLLMESH_CACHE_DIR", str(tmp_path / name))

    move("a")
    monkeypatch.setattr(writer_lease, "SILENCE", 0.0)
    monkeypatch.setattr(writer_lease, "BEAT", 0.2)
    return move


@pytest.fixture
def url():
    return f"s3://{BUCKET}/{uuid.uuid4().hex}/my run"


@pytest.fixture
def cable(s3, monkeypatch):
    cable = Cable(s3.port)
    monkeypatch.setenv("AWS_ENDPOINT_URL", cable.url)
    yield cable
    cable.close()


def rig_for(url, *overrides):
    rig = Rig(configure(f"run.dir={url}", "run.save_every=1", *overrides))
    rig.run.folder.warn = rig.run.console.warn
    return rig


def train(rig, width=1):
    """The number of updates that the weights have had."""
    asyncio.run(rig.train(learner := Counter(width)))
    return learner.weight[0]


def at_step(rig, step, action):
    """Act as this command's `step`th step begins."""

    async def act():
        action()

    return rig.trouble("open", act, lambda count, _: count == 2 * step - 1)


def steps(objects):
    return [json.loads(line)["step"] for line in objects["metrics.jsonl"].splitlines()]


def saved(objects):
    return sorted({name.split("/")[1] for name in objects if name.startswith("checkpoints/")})


def test_the_server_listens_on_loopback_only(s3):
    assert listening(family(s3.process.pid)) == {"127.0.0.1"}


@pytest.mark.extended
async def test_a_model_resumes_exports_and_starts_another_run_on_empty_hosts(s3, host, url, tiny, tmp_path):
    def config(*overrides):
        return load_config([], [*tiny_run(tiny, tmp_path), "eval.every=0", "run.steps=2", *overrides])

    await (whole := LocalMesh(config())).train()
    expected = tensors(whole.learner.worker.weights())
    await LocalMesh(config(f"run.dir={url}", "run.steps=1")).train()
    host("b")
    await (resumed := LocalMesh(config(f"run.dir={url}"))).train()
    assert len(resumed.learner.batches) == 1
    assert distance(tensors(resumed.learner.worker.weights()), expected) == 0

    host("c")
    assert f"{url}/export/step-000002" in export(f"run.dir={url}")
    exported = load(s3.contents(f"{url}/export/step-000002")["model.safetensors"])
    assert exported and all(torch.equal(value, expected[name]) for name, value in exported.items())
    assert not list((tmp_path / "c").rglob("optimizer-*"))
    with pytest.raises(InputError, match="already exists"):
        export(f"run.dir={url}")

    for name, content in s3.contents(f"{url}/checkpoints/step-000002").items():
        s3.put(f"{url}-copy/{name}", content)
    for number, origin in enumerate([f"{url}/", f"{url}/checkpoints/step-000002", f"{url}-copy"]):
        host(f"d{number}")
        stored = with_absolute_paths(config(f"run.init_from={origin}"), tmp_path)
        assert stored.run.init_from == origin.rstrip("/")
        checkpoint = find_checkpoint(Path(stored.run.init_from), print)
        assert distance(tensors(checkpoint.chunks("model")), expected) == 0
    with pytest.raises(InputError, match="neither a checkpoint nor a run"):
        find_checkpoint(Path(f"{url}/checkpoints/step-000009"), print)


@pytest.mark.extended
def test_whatever_a_kill_leaves_in_the_bucket_resumes_on_an_empty_host(s3, host, url, monkeypatch):
    states = []
    with monkeypatch.context() as patch:

        def watched(change):
            def watch(*arguments):
                change(*arguments)
                if (state := s3.contents(url)) not in states:
                    states.append(state)

            return watch

        for name in ("upload", "delete", "delete_folder"):
            patch.setattr(Bucket, name, watched(getattr(Bucket, name)))
        train(rig_for(url, "run.steps=2", "run.keep=1"))

    seen = set()
    for number, state in enumerate(states):
        for name, content in state.items():
            s3.put(f"{url}{number}/{name}", content)
        last = max((int(name.split("/")[1][5:]) for name in state if name.endswith("/checkpoint.json")), default=0)
        host(f"b{number}")
        assert train(rig := rig_for(f"{url}{number}", "run.steps=3", "run.keep=1", "run.save_every=0")) == 3
        later = [
            content
            for name, content in state.items()
            if (step := re.match(r"episode-log/train-(\d+)", name)) and int(step[1]) > last
        ]
        assert len(rig.seen("reset")) == 2 * (3 - last) - sum(content.count(b'"member":') for content in later)
        after = s3.contents(f"{url}{number}")
        assert steps(after) == [1, 2, 3] and saved(after) == ["step-000003"]
        assert sum(name.startswith("episodes/") for name in after) == 3
        seen.add(last)
    assert seen == {0, 1, 2}


def test_an_episode_is_in_the_bucket_while_its_batch_goes_on(s3, host, url, monkeypatch):
    monkeypatch.setattr(upload, "SEND_EVERY", 3600)
    picture, states = Observation("look", [PIL.Image.new("RGB", (4, 3), "red")]), []

    async def show():
        return picture

    async def copy_the_bucket():
        await asyncio.to_thread(wait_for, lambda: any(name.startswith("episode-log/") for name in s3.contents(url)), 30)
        states.append(s3.contents(url))

    train(rig_for(url).trouble("reset", show).trouble("finish", copy_the_bucket, lambda count, _: count == 2))
    for name, content in states[0].items():
        s3.put(f"{url}-lost/{name}", content)
    host("b")
    assert train(rig := rig_for(f"{url}-lost")) == 1 and len(rig.seen("reset")) == 1


def test_the_wait_for_a_working_copy_has_a_deadline(url, monkeypatch):
    monkeypatch.setattr(client, "TURN_SECONDS", 0.1)
    with client.in_turn(working_copy(url)), pytest.raises(RunError, match="another command on this host has held"):
        client.in_turn(working_copy(url)).__enter__()


KILLED_IN_A_SAVE = """
import asyncio, os, sys
from rollmesh.store.s3.client import Bucket
from tests.support.rig import Counter, Rig, configure
upload = Bucket.upload
def until_killed(bucket, name, path):
    if name == "checkpoints/step-000002/checkpoint.json":
        os.kill(os.getpid(), 9)
    upload(bucket, name, path)
Bucket.upload = until_killed
asyncio.run(Rig(configure(f"run.dir={sys.argv[1]}", "run.save_every=1", "run.steps=3")).train(Counter()))
"""


def test_a_killed_hosts_copy_never_overwrites_what_another_host_did_since(s3, host, url, tmp_path, monkeypatch):
    run("python", "-c", KILLED_IN_A_SAVE, url, status=-signal.SIGKILL)
    host("b")
    monkeypatch.setattr(writer_lease, "SILENCE", 1.5)
    assert train(rig_for(url, "run.steps=4")) == 4
    before = s3.contents(url)

    host("a")
    assert train(rig := rig_for(url, "run.steps=5")) == 5
    after = s3.contents(url)
    assert len(rig.seen("reset")) == 2 and after["metrics.jsonl"].startswith(before["metrics.jsonl"])
    assert saved(after) == ["step-000004", "step-000005"]
    assert "set-aside" in rig.output.getvalue()
    assert list((tmp_path / "a/set-aside").glob("*/checkpoints/step-000002/checkpoint.json"))


@pytest.mark.extended
def test_a_copy_follows_a_bucket_that_has_moved_on_or_been_emptied(s3, host, url):
    for name, count in [("a", 1), ("b", 4), ("a", 5)]:
        host(name)
        assert train(rig := rig_for(url, f"run.steps={count}"), width=3 * 2**20 if count == 1 else 1) == count
        assert "warning" not in rig.output.getvalue()
    assert steps(s3.contents(url)) == [1, 2, 3, 4, 5]
    s3.files.delete_dir(url.removeprefix("s3://"))
    rig = rig_for(url, "run.seed=5")
    rig.run.folder.check("train", rig.config)
    assert rig.run.folder.checkpoints.steps() == []
    assert train(rig) == 1 and saved(s3.contents(url)) == ["step-000001"]


def test_episodes_after_the_last_checkpoint_leave_the_bucket_and_damage_is_set_aside(s3, host, url):
    train(rig_for(url, "run.steps=3", "run.keep=3"))
    s3.put(f"{url}/checkpoints/step-000003/model-00000.safetensors", b"cut")
    host("b")
    train(rig_for(url, "run.steps=2", "run.keep=3"))
    after = s3.contents(url)
    assert saved(after) == ["damaged-1-step-000003", "step-000001", "step-000002"] and steps(after) == [1, 2]
    assert "episodes/train-000003.jsonl" not in after and "episodes/train-000002.jsonl" in after


def test_clearing_part_of_a_copy_deletes_nothing_in_the_bucket(s3, url):
    train(rig := rig_for(url, "run.steps=2"))
    for name in ("episodes", "checkpoints"):
        shutil.rmtree(rig.run.folder.path / name)
    assert train(rig_for(url, "run.steps=3")) == 3
    assert sum(name.startswith("episodes/") for name in s3.contents(url)) == 3


@pytest.mark.parametrize("name", ["/notes.txt", "/deep/er/data.json", "/run.json", ""])
def test_a_foreign_prefix_is_refused_and_left_alone(s3, url, name):
    s3.put(url + name, b"mine")
    with pytest.raises(InputError, match=r"no rollmesh run|already exists"):
        train(rig_for(url))
    assert list(Bucket(url.removeprefix("s3://").rpartition("/")[0]).files()) == [f"my run{name}"]


def test_another_runs_prefix_is_refused(host, url):
    train(rig_for(url))
    host("b")
    with pytest.raises(InputError, match=f"{url} holds another run"):
        train(rig_for(url, "run.seed=1"))


def test_a_second_command_is_refused_and_the_first_goes_on(s3, host, url, monkeypatch):
    monkeypatch.setattr(writer_lease, "SILENCE", 10.0)

    def second():
        for name in "ab":
            host(name)
            with (
                pytest.raises(InputError, match="another command"),
                RunFolder(run_dir(config)).claimed("train", config),
            ):
                pass
            assert find_checkpoint(Path(url), print).step == 1  # it may be read meanwhile
            refused.append(name)
        host("a")

    refused, rig = [], rig_for(url, "run.steps=2")
    config = rig.config
    assert train(at_step(rig, 2, second)) == 2
    assert refused == ["a", "b"] and steps(s3.contents(url)) == [1, 2]


def test_of_two_that_start_together_one_is_refused(url):
    bucket = Bucket(url.removeprefix("s3://"))
    first, second = writer_lease.WriterLease.after(bucket, None), writer_lease.WriterLease.after(bucket, None)
    first.take()
    with pytest.raises(InputError, match="another command"):
        second.take()
    first.verify()


def test_a_command_that_was_taken_for_dead_stops_without_writing(s3, url):
    def displace():
        bucket = Bucket(url.removeprefix("s3://"))
        writer_lease.WriterLease.after(bucket, writer_lease.last_claim(bucket)).take()
        before.update(s3.contents(url))

    before = {}
    with pytest.raises(RunError, match="taken by another command"):
        train(at_step(rig_for(url, "run.steps=9"), 2, displace))
    assert s3.contents(url) == before


def test_results_arrive_between_checkpoints(s3, url, monkeypatch):
    monkeypatch.setattr(upload, "SEND_EVERY", 0.1)
    rig, seen = rig_for(url, "run.steps=2", "run.save_every=0"), []
    train(at_step(rig, 2, lambda: seen.append(wait_for(lambda: "episodes/train-000001.jsonl" in s3.contents(url), 10))))
    assert seen == [True]


def test_a_short_outage_is_reported_and_waited_out(s3, url, cable):
    rig = rig_for(url, "run.steps=3", "faults.patience=30")

    def warn(text):
        rig.run.console.warn(text)
        cable.cut = False

    rig.run.folder.warn = warn
    assert train(at_step(rig, 2, cable.sever)) == 3
    assert f"cannot write to {url}" in rig.output.getvalue() and "is back" in rig.output.getvalue()
    assert steps(s3.contents(url)) == [1, 2, 3]


def test_a_long_outage_stops_the_run_and_loses_nothing(s3, url, cable, monkeypatch):
    rig = rig_for(url, "run.steps=3", "run.keep=1", "faults.patience=0.3")
    with pytest.raises(RunError, match=f"cannot write to {url}.*Nothing is lost"):
        train(at_step(rig, 2, cable.sever))
    assert saved(s3.contents(url)) == ["step-000001"]
    with pytest.raises(InputError, match="Check the network"):
        train(rig_for(url))

    cable.cut, started = False, time.monotonic()
    monkeypatch.setattr(writer_lease, "SILENCE", 60.0)  # which its own host need not wait for
    rig = rig_for(url, "run.steps=3", "run.keep=2")
    assert train(rig) == 3
    assert len(rig.seen("reset")) == 2 and time.monotonic() - started < 30
    after = s3.contents(url)
    assert steps(after) == [1, 2, 3] and saved(after) == ["step-000002", "step-000003"]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "a-wrong-secret"}, "SIGNATURE_DOES_NOT_MATCH.*credentials"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "ACCESS_DENIED.*credentials"),
        ({"AWS_ACCESS_KEY_ID": READER}, "cannot write to.*ACCESS_DENIED"),
        ({"AWS_ENDPOINT_URL": "http://me:a-wrong-secret@127.0.0.1:{port}"}, "with no credentials"),
    ],
)
def test_bad_credentials_get_one_message_before_any_work(s3, url, monkeypatch, variables, message):
    for name, value in variables.items():
        monkeypatch.setenv(name, value.format(port=s3.port))
    with pytest.raises(InputError, match=message) as caught:
        train(rig := rig_for(url))
    assert not rig.events and "\n" not in str(caught.value) and "-secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("s3://no-such-bucket/a", "there is no bucket no-such-bucket"),
        ("s3://", "s3://bucket/prefix"),
        ("s3://runs/a/../../b", "s3://bucket/prefix"),
        ("s3://me:a-wrong-secret@runs/a", "AWS_. variables"),
        ("s3://runs/a?secret_key=a-wrong-secret", "AWS_. variables"),
        ("gs://runs/a", "gs:// is not supported"),
    ],
)
def test_a_bad_url_is_refused(given, message):
    with pytest.raises(InputError, match=message) as caught:
        train(rig_for(given))
    assert "-secret" not in str(caught.value)


def test_doctor_tries_the_bucket(url):
    assert check_run_folder(configure(f"run.dir={url}")).verdict == Verdict.OK
    assert check_run_folder(configure("run.dir=s3://no-such-bucket/a")).verdict == Verdict.FAILED


def evaluate(path):
    rig = rig_for(shown(path))
    with (folder := rig.run.folder).claimed("eval", rig.config), rig.run.summarised():
        folder.write_config(rig.config)
        asyncio.run(rig.run.evaluate(rig.collection, 0, 0))


def test_evaluations_from_several_hosts_keep_each_others_results(s3, host, url):
    train(rig_for(url))
    for name in "bc":
        host(name)
        assert stored_config([], [f"run.dir={url}"]).exists()
        evaluate(unused(run_dir(configure(f"run.dir={url}")) / "evals", "{}"))
        evaluate(run_dir(configure(f"run.dir={url}-eval")))
    assert stored_config([], [f"run.dir={url}-eval"]) is None
    train(rig_for(url, "run.steps=2"))
    assert {"evals/1/summary.json", "evals/2/episodes/eval-000000.jsonl"} <= {*s3.contents(url)}
    assert {"episodes/eval-000000.jsonl", "earlier/1/episodes/eval-000000.jsonl"} <= {*s3.contents(f"{url}-eval")}


def test_a_url_names_a_checkpoint_or_pass_rates(s3, host, url):
    train(rig_for(url))
    s3.put(f"{url}/pass_rates.json", b"{}")
    host("b")
    path = as_path(f"{url}/checkpoints/step-000001")
    assert find_checkpoint(path, print).step == 1
    assert shown(run_of(path)) == url and (path / "checkpoint.json").exists()
    for name, given in [("c", url), ("d", f"{url}/pass_rates.json")]:
        host(name)
        assert locate(given).read_bytes() == b"{}"


def test_a_stored_config_names_the_url_and_no_secret(s3, url):
    config = configure(f"run.dir={url}/")
    train(Rig(config := with_absolute_paths(config, run_dir(config))))
    objects = s3.contents(url)
    assert config.run.dir == url and objects["config.yaml"].decode() == dump_config(config)
    private = [KEY, SECRET, os.environ["ROLLMESH_CACHE_DIR"]]
    assert not any(text.encode() in content for content in objects.values() for text in private)


def test_chat_data_with_images_goes_from_bucket_to_bucket(s3, host, url):
    asyncio.run(rig_for(url, "tasks.walk.env=tests.support.chats:Gallery").train())
    host("b")
    export(f"run.dir={url}", f"--chat={url}.jsonl")
    lines = s3.contents(url.rpartition("/")[0])["my run.jsonl"].splitlines()
    assert [len(json.loads(line)["images"]) for line in lines] == [2, 2]
    with pytest.raises(InputError, match="already exists"):
        export(f"run.dir={url}", f"--chat={url}.jsonl")


def test_the_viewer_follows_a_run_in_a_bucket_and_fetches_only_what_it_shows(host, url, monkeypatch):
    monkeypatch.setattr(run_index, "BUCKET_SECONDS", 0)
    gallery = "tasks.walk.env=tests.support.chats:Gallery"
    asyncio.run(rig_for(url, gallery, "run.steps=2").train())
    host("b")
    pages = TestClient(make_app(run_index.RunIndex.of([url]), Access()), base_url="http://localhost")
    pages.params = {"run": url}
    image = re.search("name=([0-9a-f]+)", pages.get("/episode").text)[1]
    assert pages.get("/image", params={"run": url, "name": image}).content.startswith(b"\x89PNG")
    assert [path.name for path in (working_copy(url) / "episodes").iterdir()] == ["train-000002.jsonl"]
    host("a")
    asyncio.run(rig_for(url, gallery, "run.steps=3").train())
    host("b")
    assert pages.get("/curves").json()[0]["curves"]["train/reward_mean"][0] == [1, 2, 3]
    assert "Train step 3" in pages.get("/episode").text
    with pytest.raises(InputError, match="name each run"):
        run_index.RunIndex.of([url.rpartition("/")[0]])


@pytest.fixture
def train_apart(tiny, tmp_path, url, monkeypatch):
    """With a worker that does not see the driver's disk."""
    start = ShardWriter.start
    monkeypatch.setattr(ShardWriter, "start", lambda writer, folder, *more: start(writer, folder / "elsewhere", *more))
    settings = [*tiny_run(tiny, tmp_path), "cluster.local=true", "eval.every=0", "faults.patience=0"]
    return lambda *more: rollmesh.train([*settings, f"run={{dir: '{url}', steps: 1, viewer: false}}", *more])


def test_a_worker_sends_its_shards_itself_and_a_manifest_that_was_cut_off_follows(
    s3, host, url, train_apart, tmp_path, monkeypatch
):
    def all_but_manifests(bucket, name, path, upload=Bucket.upload):
        if name.endswith("checkpoint.json"):
            raise client.BucketError("cut off")
        upload(bucket, name, path)

    with monkeypatch.context() as patch, pytest.raises(RunError, match="cut off"):
        patch.setattr(Bucket, "upload", all_but_manifests)
        train_apart()
    assert not list((tmp_path / "a").rglob("*.safetensors"))
    Checkpoint.open(working_copy(url) / "checkpoints/step-000001", "model")  # as an export would
    train_apart("run.steps=2")
    assert saved(objects := s3.contents(url)) == ["step-000001", "step-000002"] and not any(
        "/." in key for key in objects
    )
    train_apart("run={steps: 2, save_every: 1}", f"run.dir={tmp_path}/on-disk")
    host("b")
    for step in "checkpoints/step-000001", "checkpoints/step-000002":
        found, expected = (Checkpoint.open(run / step).chunks("") for run in (working_copy(url), tmp_path / "on-disk"))
        assert distance(tensors(found), tensors(expected)) < 1e-5


def test_a_worker_that_may_not_write_or_has_another_server_is_not_asked_to(s3, url, monkeypatch):
    root = url.removeprefix("s3://")
    Bucket(root).write("claim", b"held")
    assert shards.ShardBucket(root, "claim", "step").is_writable(0)
    assert not shards.ShardBucket(root, "another claim", "step").is_writable(0)
    assert not shards.ShardBucket(root, "claim", "step", server="").is_writable(0)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", READER)
    assert not shards.ShardBucket(root, "claim", "step").is_writable(0)


def test_after_a_lost_shard_the_driver_saves(s3, host, url, train_apart, monkeypatch, capsys):
    send = shards.ShardBucket.send
    monkeypatch.setattr(shards.ShardBucket, "send", lambda *given: "model" in given[1].name or send(*given))
    train_apart()
    assert re.search("cannot save step 1 .* is not in the bucket", "".join(capsys.readouterr()))
    host("b")
    assert "model-00000.safetensors" in Checkpoint.open(working_copy(url) / "checkpoints/step-000001").files
