"""Checks of this host: its GPUs, its disk, and the W&B login."""

import importlib.util
import math
import netrc
import os
import shutil
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from safetensors import safe_open

from rollmesh.config import Config
from rollmesh.doctor.findings import Finding, Verdict
from rollmesh.engines import vllm_build
from rollmesh.errors import InputError, RunError
from rollmesh.models.info import ModelInfo, empty_model
from rollmesh.models.targets import adapter_parameters
from rollmesh.sizing.host import QUERY, listed_cards
from rollmesh.store.folder import RunFolder
from rollmesh.store.paths import run_dir, with_absolute_paths
from rollmesh.utils.redaction import describe

_GIB = 2**30
_SPARE_BYTES = _GIB  # for episodes, images and logs


@dataclass(frozen=True)
class Gpu:
    name: str
    bytes: int | None


@dataclass(frozen=True)
class Size:
    """A model's parameters, and those that are trained. Under LoRA those are `added` to it."""

    total: int = 0
    trained: int = 0
    added: bool = False

    @classmethod
    def of(cls, model: ModelInfo) -> "Size":
        counts: dict[str, int] = {}
        for path in Path(model.folder).glob("*.safetensors"):
            with safe_open(path, "numpy") as file:
                counts |= {name: math.prod(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
        total = sum(counts.values())
        if adapter := model.adapter:
            return cls(total, adapter_parameters(empty_model(model.folder), adapter.rank, adapter.targets), added=True)
        tower = sum(n for name, n in counts.items() if {"visual", "vision_model", "vision_tower"} & {*name.split(".")})
        return cls(total, total - tower * model.freeze_vision)

    @property
    def frozen(self) -> int:
        return self.total if self.added else self.total - self.trained

    @property
    def checkpoint_bytes(self) -> int:
        return 12 * self.trained + (0 if self.added else 4 * self.frozen)  # float32 weights, and AdamW's two moments

    def gpu_bytes(self, config: Config) -> int:
        """The least that the Learner's workers hold between them. FSDP fetches offloaded moments for each step."""
        model, learner = config.model, config.learner
        if learner.offload_parameters:
            return 0
        width = 0.5 if model.quantization != "none" else 4 if model.dtype == "float32" else 2
        on_host = learner.offload_optimizer and learner.backend == "deepspeed"  # all but the working copy
        return round(self.frozen * width + self.trained * (width if on_host else 16))


def find_gpus() -> tuple[list[Gpu], Finding]:
    """The GPUs that a run on this host would get."""
    if not shutil.which(QUERY[0]):
        return [], Finding(Verdict.NOTE, "GPUs", "none on this host, which has no nvidia-smi")
    remedy = "Run nvidia-smi yourself. After a driver update, reboot; in a container, start it with --gpus all."
    try:
        done = subprocess.run(QUERY, capture_output=True, text=True, errors="replace", timeout=30)
        if done.returncode:
            said = " ".join((done.stdout + done.stderr).split())[:200]
            return [], Finding(Verdict.FAILED, "GPUs", f"nvidia-smi failed: {said}", remedy)
        gpus = [Gpu(card.name, card.reported or None) for card in listed_cards(done.stdout)]
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        return [], Finding(Verdict.FAILED, "GPUs", f"nvidia-smi failed: {describe(error)}", remedy)
    if not gpus:
        return [], Finding(Verdict.NOTE, "GPUs", "none is visible; see CUDA_VISIBLE_DEVICES")
    kinds = [gpu.name + (f" ({gpu.bytes / _GIB:.0f} GiB)" if gpu.bytes else "") for gpu in gpus]
    return gpus, Finding(
        Verdict.OK, "GPUs", ", ".join(f"{kinds.count(kind)} x {kind}" for kind in dict.fromkeys(kinds))
    )


def check_gpu_use(config: Config, gpus: Sequence[Gpu], size: Size) -> Iterator[Finding]:
    """For a run on this host's own GPUs. With a model's `size`, it also checks a lower bound of the memory."""
    import torch

    if torch.cuda.is_available():
        yield Finding(Verdict.OK, "PyTorch", f"{torch.__version__} sees the GPUs")
    else:
        remedy = "Install a CUDA build of torch that this driver supports, or update the driver."
        yield Finding(Verdict.FAILED, "PyTorch", f"{torch.__version__} cannot use the GPUs", remedy)
    if config.engine.name in ("auto", "vllm") and vllm_build() != "cuda":
        verdict = Verdict.FAILED if config.engine.name == "vllm" else Verdict.NOTE
        yield Finding(verdict, "vLLM", "no CUDA build is installed", "Install rollmesh's vllm extra.")
    if size.total and (have := min(gpu.bytes or 0 for gpu in gpus)):
        need = size.gpu_bytes(config) / config.learner.workers
        detail = f"each Learner worker needs at least {need / _GIB:.1f} of {have / _GIB:.1f} GiB before any activation"
        if need < have:
            yield Finding(Verdict.OK, "GPU memory", detail)
        else:
            workers = size.gpu_bytes(config) // have + 1
            remedy = f"Use a smaller model, LoRA, or learner.workers={workers} or more, a GPU each."
            yield Finding(Verdict.FAILED, "GPU memory", detail, remedy)


def check_run_folder(config: Config) -> Finding:
    path = run_dir(config)
    folder = RunFolder(path)
    try:
        folder.check("train", with_absolute_paths(config, path))
    except (InputError, RunError, OSError) as error:
        return Finding(Verdict.FAILED, "run folder", describe(error), "Set run.dir to a new folder.")
    if not ((nearest := _existing(path)).is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Finding(Verdict.FAILED, "run folder", f"cannot write to {nearest}", "Set run.dir to a folder of yours.")
    return Finding(Verdict.OK, "run folder", folder.name + ("" if folder.name == str(path) else f", copied in {path}"))


def check_disk(config: Config, size: Size) -> Finding:
    path, run = run_dir(config), config.run
    count = run.keep + (run.keep_best and config.eval.every > 0) + 1  # the oldest goes only once a new one is whole
    further = max(1, count - len(RunFolder(path).checkpoints.steps()))
    need, free = further * size.checkpoint_bytes + _SPARE_BYTES, shutil.disk_usage(_existing(path)).free
    uses = f"{further} checkpoint(s) of {size.checkpoint_bytes / _GIB:.1f} GiB and " if size.total else ""
    detail = f"{free / _GIB:.1f} GiB free, and {need / _GIB:.1f} needed for {uses}the episodes"
    if free < need:
        return Finding(
            Verdict.FAILED, "disk", detail, "Free some space, lower run.keep, or put run.dir on another disk."
        )
    return Finding(Verdict.OK, "disk", detail)


def check_wandb(loggers: Sequence[str]) -> Finding:
    """Looks where W&B's client does. The key is neither shown nor sent anywhere."""
    if "wandb" in loggers and not importlib.util.find_spec("wandb"):
        return Finding(Verdict.FAILED, "W&B login", "wandb is not installed", "Run `pip install 'rollmesh[wandb]'`.")
    if "wandb" in loggers and (mode := os.environ.get("WANDB_MODE")) in ("offline", "disabled"):
        return Finding(Verdict.OK, "W&B login", f"WANDB_MODE={mode} needs no key")
    if source := "WANDB_API_KEY" if os.environ.get("WANDB_API_KEY") else _netrc_with_key():
        return Finding(Verdict.OK, "W&B login", f"a key is in {source}; it was not tried")
    if "wandb" in loggers:
        return Finding(Verdict.FAILED, "W&B login", "no key was found", "Run `wandb login`, or set WANDB_API_KEY.")
    return Finding(Verdict.NOTE, "W&B login", "no key was found, and no logger needs one")


def _netrc_with_key() -> str | None:
    path = os.path.expanduser(os.environ.get("NETRC") or "~/.netrc")
    try:
        host = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
        entry = netrc.netrc(path).hosts.get(host)
    except (OSError, ValueError, netrc.NetrcParseError):
        return None
    return path if entry and entry[2] else None


def _existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))
