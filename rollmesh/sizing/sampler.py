"""What a Policy replica holds on each of its GPUs. This is arithmetic: no engine is run."""

from dataclasses import dataclass

from rollmesh.sizing.hardware import GIB, Card
from rollmesh.sizing.job import Job
from rollmesh.sizing.shape import NF4_BYTES, shape_of

CONTEXT = GIB // 2
"""CUDA's own, in each process that uses a GPU."""

_GRAPHS = GIB // 2  # vLLM's CUDA graphs, which it keeps while it sleeps
_LOGIT_BYTES = 12  # three copies in float32 while sampling
_TOWER_BYTES_A_PIXEL = 256


@dataclass(frozen=True)
class Sampler:
    """Bytes on a GPU while `awake`, of which `room` is for the KV cache; and on the GPU and the host while it sleeps.

    `episode` is the KV cache of the longest episode.
    """

    engine: str
    awake: int
    room: int
    episode: int
    asleep: int
    asleep_on_host: int


def sampler_of(job: Job, card: Card, width: int) -> Sampler:
    """`width` is the bytes of a number."""
    engine, shape = job.settings.engine, shape_of(job.model.folder, job.model.adapter)
    parts = engine.tensor_parallel
    weights = width * (shape.parameters + shape.adapters)
    episode = width * shape.cached(job.model.context) // parts
    if engine.name == "transformers" or (job.model.adapter and width == 4):
        room = max(round(engine.cache_gib * GIB), episode)
        tower = _TOWER_BYTES_A_PIXEL * job.pictures[0][0] * job.pictures[0][1] if job.pictures else 0
        working = max(tower, width * shape.activations(job.model.context))
        is_4bit = job.settings.model.quantization != "none"  # those it keeps while it sleeps
        weights -= round((width - NF4_BYTES) * shape.linear) if is_4bit else 0
        return Sampler("Transformers", CONTEXT + weights + room + working, room, episode, CONTEXT, weights * is_4bit)

    is_large = card.reported >= 70 * GIB and "A100" not in card.name  # as vLLM decides it
    tokens = engine.vllm.get("max_num_batched_tokens") or (8192 if is_large else 2048)
    sequences = engine.vllm.get("max_num_seqs") or (128 if shape.recurrent else 1024 if is_large else 256)
    working = width * shape.activations(tokens) // parts + _LOGIT_BYTES * sequences * shape.text.vocab_size
    share = round(engine.vllm.get("gpu_memory_utilization", engine.gpu_memory_utilization) * card.bytes)
    room = share - weights // parts - working - _TOWER_BYTES_A_PIXEL * job.profiled_pixels - _GRAPHS
    kept = weights // parts if engine.vllm.get("quantization") or shape.packed else 0
    return Sampler("vLLM", CONTEXT + share, room, episode, CONTEXT + _GRAPHS, kept)
