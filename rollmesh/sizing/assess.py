"""Works a plan out and puts it into words. The process is of no use for training afterwards."""

import gc

from rollmesh.sizing.count import compute_as_a_gpu_does
from rollmesh.sizing.estimate import SPARE, Estimate
from rollmesh.sizing.hardware import GIB, Hardware
from rollmesh.sizing.job import Job
from rollmesh.sizing.planner import Planner
from rollmesh.sizing.report import Report


def assess(job: Job, hardware: Hardware) -> Report:
    compute_as_a_gpu_does()
    gc.freeze()  # each count starts with a collection, which would go through all that is imported
    planner = Planner(hardware)
    longest, budget = planner.estimate(job), planner.budget(job)
    found = planner.estimate(job, budget) if budget > longest.tokens else longest
    missing, scarce = found.shortages(), found.shortages(SPARE)
    if missing:
        verdict = f"It does not fit: {'; '.join(missing)}."
    elif scarce:
        verdict = f"It fits, with less than {SPARE:.0%} to spare: {'; '.join(scarce)}."
    else:
        verdict = f"It fits, with {SPARE:.0%} or more to spare."
    remedy = _advice(planner, job) if scarce else ""
    hopeless = bool(missing) and _is_hopeless(planner, job, hardware)
    return Report(_lines(found, budget), verdict, remedy, not missing, hopeless, budget)


def _is_hopeless(planner: Planner, job: Job, hardware: Hardware) -> bool:
    """By counted tensors alone, since a run is refused for it."""
    if job.settings.learner.backend != "fsdp" or hardware.mixed:
        return False
    at_rest = (phase.tensors for phase in planner.estimate(job).phases if "update" not in phase.name)
    if max(at_rest) > hardware.card.reported:  # which saves a count
        return True
    return max(phase.tensors for phase in planner.estimate(job, 16).phases) > hardware.card.reported


def _advice(planner: Planner, job: Job) -> str:
    if (changes := planner.remedy(job)) is None:
        return "No setting makes it fit. It needs more GPUs, larger ones, more host memory or a smaller model."
    settings = " ".join(f"{key}={str(value).lower()}" for key, value in changes.items())
    host = max(phase.host for phase in planner.estimate(job.changed(changes)).phases)
    caveat = " LoRA wants about ten times the learning rate." if "model.lora_rank" in changes else ""
    return f"It fits with: {settings}\nA host then needs {host / GIB:.0f} GiB.{caveat}"


def _lines(found: Estimate, budget: int) -> list[str]:
    job, hardware, sampler = found.job, found.hardware, found.sampler
    trained = f"LoRA of rank {job.model.adapter.rank}" if job.model.adapter else "full training"
    parts = f"{job.replicas} Policy replica(s) and {job.workers} Learner worker(s)"
    lines = [
        f"{job.model.name}: {found.parameters / 1e9:.2f}B parameters, {found.dtype}, {trained}",
        f"{hardware.describe()}: {parts}, {'taking turns' if job.takes_turns else 'apart'}",
        f"the longest episode has {job.model.context:,} tokens{_pictures(job)}; learner.token_budget is {budget}",
        "",
        f"{'peak GiB in':18}{'a GPU' if job.takes_turns else 'a Learner GPU':>14}{'its tensors':>13}{'the host':>10}",
        *(
            f"{phase.name:18}{phase.gpu / GIB:14.1f}{phase.tensors / GIB:13.1f}{phase.host / GIB:10.1f}"
            for phase in found.phases
        ),
        "",
    ]
    if sampler:
        room, played = max(sampler.room, 0), -(-job.episodes // job.replicas)
        lines.append(
            f"KV cache: {sampler.engine} takes {sampler.awake / GIB:.1f} GiB of a GPU and has {room / GIB:.1f} for it, "
            f"enough for {room // max(sampler.episode, 1)} longest episode(s); a replica gets up to {played} at once"
        )
    where = "this process" if job.placement == "local" else "the object store"
    lines += [
        f"weights: two versions take {found.store / GIB:.1f} GiB in {where}",
        f"disk: {job.checkpoints} checkpoints take {job.checkpoints * found.checkpoint / GIB:.1f} GiB, and the model's "
        f"own files about {2 * found.parameters / GIB:.1f} on each node",
    ]
    if sampler and sampler.engine == "vLLM" and job.takes_turns and job.settings.model.quantization != "none":
        lines[-1] += ", and as much again in TMPDIR for each replica"
    return lines


def _pictures(job: Job) -> str:
    return " and {} picture(s) of {} x {}".format(len(job.pictures), *job.pictures[0]) if job.pictures else ""
