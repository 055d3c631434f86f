"""A run's memory in each phase: the count of the learner's tensors, placed as its settings say, and all around it."""

from dataclasses import dataclass

from rollmesh.models.weights import CHUNK_BYTES
from rollmesh.sizing.count import Count
from rollmesh.sizing.hardware import GIB, Hardware
from rollmesh.sizing.job import Job
from rollmesh.sizing.sampler import CONTEXT, Sampler, sampler_of
from rollmesh.sizing.shape import NF4_BYTES, Shape, shape_of

SPARE = 0.1
"""The share of each memory that should stay free, for fragmentation and for what is only estimated."""

_NCCL = GIB // 2
_PROCESS = 3 * GIB  # on the host, with torch and CUDA's libraries
_RAY = 3 * GIB  # its daemons, the driver and the run's small actors
_STORE_SHARE = 0.3  # of a node's memory; what exceeds it is spilled to disk
_PINNED = 1.5  # torch rounds pinned memory up to powers of two


@dataclass(frozen=True)
class Phase:
    """Bytes on a Learner worker's GPU, the `tensors` of the Learner among them, and bytes on the fullest host."""

    name: str
    gpu: int
    tensors: int
    host: int


@dataclass(frozen=True)
class Estimate:
    """`tokens` is the size of the largest pass. `store` is what the published weights need of the object store."""

    job: Job
    hardware: Hardware
    dtype: str
    parameters: int
    tokens: int
    phases: list[Phase]
    sampler: Sampler | None
    store: int
    checkpoint: int

    def shortages(self, spare: float = 0) -> list[str]:
        """What does not fit, if this share of each memory is to stay free."""
        hardware, sampler, found = self.hardware, self.sampler, []

        def check(what: str, need: float, have: float) -> None:
            if need > (1 - spare) * have:
                found.append(f"{what} needs {need / GIB:.1f} of {max(have, 0) / GIB:.1f} GiB")

        fullest = max(self.phases, key=lambda phase: phase.gpu)
        check(f"a GPU, in {fullest.name},", fullest.gpu, hardware.card.bytes)
        if sampler and not self.job.takes_turns:
            check("a Policy's GPU", sampler.awake, hardware.card.bytes)
        if sampler and sampler.engine == "vLLM":
            check("the KV cache of the longest episode", sampler.episode, sampler.room)
        if hardware.host_bytes:
            fullest = max(self.phases, key=lambda phase: phase.host)
            check(f"the host, in {fullest.name},", fullest.host, hardware.host_bytes)
        return found


def dtype_on(job: Job, hardware: Hardware) -> str:
    return job.model.dtype if job.model.dtype != "auto" else "bfloat16" if hardware.card.has_bfloat16 else "float32"


def estimate(job: Job, hardware: Hardware, count: Count, tokens: int) -> Estimate:
    dtype, shape = dtype_on(job, hardware), shape_of(job.model.folder, job.model.adapter)
    width = 4 if dtype == "float32" else 2
    sampler = sampler_of(job, hardware.card, width) if job.replicas else None
    held = _Held.of(job, shape, count, width)
    workers, engines = _on_fullest_node(job, hardware)

    store = 2 * width * (shape.adapters or shape.parameters) + 2 * CHUNK_BYTES
    if job.placement == "local":
        idle = _PROCESS + store
    else:
        kept = min(store, round(_STORE_SHARE * hardware.host_bytes)) if hardware.host_bytes else store
        idle = _RAY + _PROCESS * (workers + engines) + kept
    overhead = CONTEXT + _NCCL * (job.workers > 1)
    sleeper = sampler if job.takes_turns else None

    def training(name: str, tensors: int, on_host: int) -> Phase:
        gpu, host = (sleeper.asleep, engines * sleeper.asleep_on_host) if sleeper else (0, 0)
        return Phase(name, overhead + tensors + gpu, tensors, idle + workers * on_host + host)

    tensors, on_host = (held.while_away, held.on_host_while_away) if sleeper else (held.at_rest, held.on_host)
    sampling = Phase(
        "sampling", overhead + tensors + (sleeper.awake if sleeper else 0), tensors, idle + workers * on_host
    )
    chunk = max(CHUNK_BYTES, 4 * shape.largest)
    phases = [
        training("the start", held.starting, held.loading),
        sampling,
        training("the first update", held.first_update, held.on_host),
        training("later updates", max(held.peaks["passes"], held.peaks["step"]), held.on_host),
        training("publishing", held.peaks["publishing"], held.on_host + chunk),
        training("saving", held.peaks["saving"], held.on_host + 2 * chunk),
    ]
    # Float32 weights and Adam's two moments of all that is trained, and the rest of a model that has no adapter.
    frozen = 4 * shape.tower * (not job.model.adapter and (job.model.freeze_vision or not job.model.image_token))
    checkpoint = 3 * count.moments * job.workers // 2 + frozen
    return Estimate(job, hardware, dtype, shape.parameters, tokens, phases, sampler, store, checkpoint)


@dataclass(frozen=True)
class _Held:
    """One worker's tensors on its GPU, but for `loading` and those `on_host`. It is away while the Policy samples."""

    peaks: dict[str, int]
    first_update: int
    starting: int
    at_rest: int
    while_away: int
    loading: int
    on_host: int
    on_host_while_away: int

    @classmethod
    def of(cls, job: Job, shape: Shape, count: Count, width: int) -> "_Held":
        learner = job.settings.learner
        if learner.backend == "deepspeed":
            return cls._under_deepspeed(job, shape, count, width)
        weights, moments, is_4bit = count.weights, count.moments, job.settings.model.quantization != "none"
        is_sharded = job.workers > 1 or width == 2 or learner.offload_parameters
        loading = 4 * shape.largest if is_sharded and not (is_4bit or shape.packed) else _whole_model(job, shape, width)
        gathered = count.without_state["saving"]  # the start-up checks hold one layer whole, as saving does
        if learner.offload_parameters:
            stay = round(NF4_BYTES * shape.linear) * is_4bit
            peaks = {section: peak + stay for section, peak in count.without_state.items()}
            on_host = round(_PINNED * (weights + count.gradients)) + moments
            return cls(peaks, peaks["passes"], stay + gathered, stay, stay, loading + 2 * weights, on_host, on_host)
        peaks, lean = count.whole, count.without_moments
        first, on_host = max(lean["passes"], peaks["step"]), moments * learner.offload_optimizer
        if learner.offload_optimizer:  # the step fetches them
            peaks = lean | {"step": peaks["step"]}
        return cls(
            peaks, first, weights + gathered, weights + moments - on_host, 0, loading, on_host, weights + moments
        )

    @classmethod
    def _under_deepspeed(cls, job: Job, shape: Shape, count: Count, width: int) -> "_Held":
        """FSDP's passes stand in for its own. It computes with a copy of the weights, and never leaves the GPU."""
        learner, copy = job.settings.learner, width * shape.parameters
        own_copy, trained = copy // (job.workers if learner.zero_stage == 3 else 1), 2 * count.gradients + count.moments
        on_host = own_copy * learner.offload_parameters + trained * learner.offload_optimizer
        rest = own_copy + trained - on_host
        peaks = {section: peak + rest for section, peak in count.without_state.items()}
        on_host, loading = round(_PINNED * on_host), _whole_model(job, shape, width)
        return cls(peaks, peaks["passes"], max(copy, rest), rest, rest, loading + on_host, on_host, on_host)


def _whole_model(job: Job, shape: Shape, width: int) -> int:
    return (width if job.model.adapter else 4) * shape.parameters


def _on_fullest_node(job: Job, hardware: Hardware) -> tuple[int, int]:
    """The Learner's workers and the engines' processes. The driver is taken to be there too."""
    workers, engines = min(job.workers, hardware.gpus), job.replicas * job.settings.engine.tensor_parallel
    return workers, min(engines, hardware.gpus - (0 if job.takes_turns else workers))
