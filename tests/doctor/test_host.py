"""The checks of the host, against a stand-in nvidia-smi, disk and netrc."""

import shutil
from types import SimpleNamespace

import pytest

from rollmesh.config import load_config
from rollmesh.doctor import host
from rollmesh.doctor.findings import Verdict
from rollmesh.models.info import inspect_model
from tests.support.learning import make_worker, tensors
from tests.support.models import load_model

GIB = 2**30
THREE_BILLION = host.Size(3 * GIB, 3 * GIB)
TWO_CARDS = "echo '0, GPU-aa11, NVIDIA A10G, 24576'; echo '1, GPU-bb22, NVIDIA A10G, 24576'"


@pytest.mark.parametrize(
    ("script", "visible", "count", "line"),
    [
        (None, None, 0, "note  GPUs: none on this host"),
        (TWO_CARDS, None, 2, "ok    GPUs: 2 x NVIDIA A10G (24 GiB)"),
        (TWO_CARDS, "1", 1, "ok    GPUs: 1 x"),
        (TWO_CARDS, "GPU-aa", 1, "ok    GPUs: 1 x"),
        (TWO_CARDS, "", 0, "note  GPUs: none is visible"),
        ("echo '0, GPU-aa11, GB10, [N/A]'", None, 1, "ok    GPUs: 1 x GB10"),
        ("echo Driver/library version mismatch; exit 18", None, 0, "FAIL  GPUs: nvidia-smi failed: Driver/library"),
        ("echo nonsense", None, 0, "FAIL  GPUs"),
    ],
)
def test_gpus_are_those_that_nvidia_smi_lists_and_a_run_may_see(tmp_path, monkeypatch, script, visible, count, line):
    if script:
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    gpus, finding = host.find_gpus()
    assert len(gpus) == count and str(finding).startswith(line)


@pytest.mark.parametrize(("workers", "verdict"), [(2, Verdict.FAILED), (3, Verdict.OK)])
def test_the_learners_share_must_fit_a_gpu(workers, verdict):
    config = load_config(overrides=[f"learner.workers={workers}"])
    *_, memory = host.check_gpu_use(config, [host.Gpu("A10G", 24 * GIB)] * 4, THREE_BILLION)
    assert memory.verdict is verdict and ("learner.workers=3" in memory.remedy) == (verdict is Verdict.FAILED)


def size_of(folder, *settings):
    return host.Size.of(inspect_model(load_config(overrides=[f"model.path={folder}", *settings]).model))


def test_parameters_are_counted_from_the_files(tiny):
    count = sum(parameter.numel() for parameter in load_model(tiny).parameters())
    assert size_of(tiny, "model.freeze_vision=true") == host.Size(count, count)


@pytest.mark.slow
def test_under_lora_only_the_adapters_are_trained_and_saved(tiny):
    worker = make_worker(tiny, "model.lora_rank=4")
    saved = sum(tensor.numel() for tensor in tensors(worker.state("model")).values())
    size = size_of(tiny, "model.lora_rank=4")
    assert (size.trained, size.checkpoint_bytes, size.frozen) == (saved, 12 * saved, size_of(tiny).total)


@pytest.mark.parametrize(
    ("settings", "gib"),
    [
        ("model.lora_rank=8", 7),
        ("model.lora_rank=8 model.dtype=float32", 13),
        ("model.lora_rank=8 model.quantization=nf4", 2.5),
        ("learner.offload_optimizer=true", 48),
        ("learner.offload_optimizer=true learner.backend=deepspeed", 6),
        ("learner.offload_parameters=true", 0),
    ],
)
def test_what_saves_gpu_memory_is_counted(settings, gib):
    size = host.Size(3 * GIB, GIB // 16, added=True) if "lora" in settings else THREE_BILLION
    assert size.gpu_bytes(load_config(overrides=settings.split())) == gib * GIB


@pytest.mark.parametrize(("free", "verdict"), [(144, Verdict.FAILED), (145, Verdict.OK)])
def test_the_disk_must_hold_the_kept_checkpoints_the_best_and_a_new_one(tmp_path, monkeypatch, free, verdict):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free * GIB))
    finding = host.check_disk(load_config(overrides=[f"run.dir={tmp_path}/not/yet"]), THREE_BILLION)
    assert finding.verdict is verdict and "4 checkpoint(s) of 36.0 GiB" in finding.detail


@pytest.mark.parametrize(("name", "verdict"), [("new", Verdict.OK), (".", Verdict.FAILED), ("file/x", Verdict.FAILED)])
def test_the_run_folder_is_checked_and_not_made(tmp_path, name, verdict):
    (tmp_path / "file").touch()
    assert host.check_run_folder(load_config(overrides=[f"run.dir={tmp_path}/{name}"])).verdict is verdict
    assert [path.name for path in tmp_path.iterdir()] == ["file"]


@pytest.mark.parametrize(
    ("variable", "netrc", "loggers", "verdict"),
    [
        ("hunter2", "", ["wandb"], Verdict.OK),
        ("", "machine api.wandb.ai login user password hunter2", ["wandb"], Verdict.OK),
        ("", "machine other.test login user password hunter2", ["wandb"], Verdict.FAILED),
        ("", "hunter2 is no entry", ["console"], Verdict.NOTE),
    ],
)
def test_a_wandb_key_is_found_and_never_shown(tmp_path, monkeypatch, variable, netrc, loggers, verdict):
    (tmp_path / "netrc").write_text(netrc)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_API_KEY", variable)
    monkeypatch.delenv("WANDB_BASE_URL", raising=False)
    finding = host.check_wandb(loggers)
    assert finding.verdict is verdict and "hunter2" not in str(finding)
