"""Judges a family by a whole run, and by the stock model. `python -m tests.support.conformance` writes the table."""

import json
import sys
import tempfile
import zlib
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

import rollmesh
from rollmesh import Env, InputError, Observation, Outcome
from rollmesh.store.files import read_lines
from tests.support.commands import ROOT
from tests.support.engines import VLLM_ON_GPU
from tests.support.families import FAMILIES, WINDOW, make_family
from tests.support.models import reference_logprobs
from tests.support.remote import Child
from tests.support.vision import IMAGE, picture

TABLE = ROOT / "docs" / "reference" / "families.md"
COLUMNS = {
    "Transformers": ("transformers", False),
    "Transformers, LoRA": ("transformers", True),
    "vLLM": ("vllm", False),
    "vLLM, LoRA": ("vllm", True),
}
SEEING = {"Qwen3.5", "Qwen2.5-VL", "Qwen3-VL", "Gemma 3", "SmolVLM"}
LIMITS = {"float32": 1e-4, "bfloat16": 0.05}
_PREFACE = """# Model families

`python -m tests.support.conformance` writes this table, and `tests/test_families.py` holds the product to it. Each
cell is a run of two steps in local mode, on CPUs, with a tiny random model whose files are laid out as the family's
are. Its prompts are longer than its sliding window, and have a picture where the name says so. A cell passes if the
stock model, under eager attention, gives the sampled log-probs both before training and as the export, to a mean of
0.0001 in float32 or 0.05 in bfloat16. Training must have moved them by four times as much, and must have changed the
experts. The export must have the base's architecture and tensors.
"""


class Survey(Env):
    """Pays by a checksum of the reply, so that any model has a gradient."""

    async def reset(self, seed):
        return Observation(
            f"Say something about {seed % 10}, in a few words.", [picture(0).png] * self.config["images"]
        )

    async def step(self, reply):
        return Outcome(Observation("Go on."), reward=zlib.crc32(reply.encode()) % 8 / 8)


def verdict(family, column, scratch):
    """The table's cell. Where the product is wrong, this raises."""
    engine, lora = COLUMNS[column]
    base = make_family(Path(scratch) / "base", family)
    dtype, images = "float32", family in SEEING
    while True:  # a refusal may name what would work
        try:
            _judge(family, base, engine, lora, dtype, images, Path(tempfile.mkdtemp(dir=scratch)))
        except InputError as refusal:
            if dtype == "float32" and "only in bfloat16" in str(refusal):
                dtype = "bfloat16"
            elif images and "parts of a picture" in str(refusal):
                images = False
            else:
                return f"refused: {refusal}"
        else:
            return (
                "passes" + " in bfloat16" * (dtype != "float32") + " without pictures" * (images != (family in SEEING))
            )


def _judge(family, base, engine, lora, dtype, images, scratch):
    task = {"env": f"{Survey.__module__}:Survey", "max_turns": 2, "config": {"images": int(images)}}
    run = rollmesh.train(
        {
            "model": {"path": base, "dtype": dtype, "lora_rank": 4 * lora},
            "tasks": {"survey": task},
            "engine": {"name": engine, "cache_gib": 0.05, "gpu_memory_utilization": 0.1 if VLLM_ON_GPU else 0.8},
            "rollout": {"n": 4, "groups": 1, "max_tokens": 6},
            "optim": {"lr": 0.04 if lora else 0.004},
            "eval": {"every": 2, "at_start": False, "episodes": 4, "temperature": 1.0},
            "cluster": {"local": True},
            "run": {"dir": str(scratch / "run"), "steps": 2, "viewer": False},
        }
    )
    run.export(scratch / "export")
    before, after = _stock(base), _stock(scratch / "export")
    first, last = (_calls(run.folder, pattern) for pattern in ("train-*1.jsonl", "eval-*2.jsonl"))
    gaps = _gap(before, first), _gap(after, last), _gap(before, last)
    print(f"{family}, {engine}, LoRA {lora}, {dtype}: gaps {gaps}", file=sys.stderr)
    assert min(len(context) for context, _ in first) > WINDOW
    assert all(call["images"] for _, call in first) == images
    assert max(gaps[:2]) < LIMITS[dtype] and gaps[2] > 4 * LIMITS[dtype], gaps

    assert type(after) is type(before)
    assert type(transformers.AutoProcessor.from_pretrained(scratch / "export")) is type(
        transformers.AutoProcessor.from_pretrained(base)
    )
    old, new = before.state_dict(), after.state_dict()
    assert not [name for name in old if ".experts." in name and old[name].ndim == 3 and old[name].equal(new[name])]
    assert _keys(scratch / "export") >= _keys(base) - {"lm_head.weight"} or family.endswith("MXFP4")


def _stock(folder):
    config = json.loads((Path(folder) / "config.json").read_text())
    options = (
        {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if "quantization_config" in config else {}
    )
    kind = getattr(transformers, config["architectures"][0])
    model, found = kind.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
        **options,
    )
    assert not found["missing_keys"] and not found["unexpected_keys"], found
    return model.float().eval()


def _keys(folder):
    return {key for file in Path(folder).glob("*.safetensors") for key in load_file(file)}


def _calls(run, pattern):
    """Each stored call, with its whole context."""
    (file,) = (run / "episodes").glob(pattern)
    calls = []
    for episode in read_lines(file):
        wholes = []
        for call in episode["calls"]:
            context = ([] if call["parent"] is None else wholes[call["parent"]][: call["shared"]]) + call["prompt"]
            wholes.append(context + call["sampled"])
            # The stock model would take a sampled mark of a picture for one.
            if call["images"] and max(call["sampled"]) >= IMAGE:
                break
            calls.append((context, call))
    return calls


@torch.no_grad()
def _gap(model, calls):
    differences = [
        reference_logprobs(model, context, call["sampled"], images=[picture(0)] * len(call["images"]))
        - torch.tensor(call["logprobs"])
        for context, call in calls
    ]
    return torch.cat(differences).abs().mean().item()


def stored_table():
    """By family and column."""
    rows = [line.strip("| ").split(" | ") for line in TABLE.read_text().splitlines() if line.startswith("| ")]
    return {row[0].removesuffix(", with pictures"): dict(zip(COLUMNS, row[1:], strict=True)) for row in rows[1:]}


def _write_table():
    lines, reasons = [_PREFACE, f"| Family | {' | '.join(COLUMNS)} |", "|---" * (1 + len(COLUMNS)) + "|"], {}
    with Child() as child:
        for family in FAMILIES:
            cells = []
            for column in COLUMNS:
                with tempfile.TemporaryDirectory() as scratch:
                    word, _, reason = child.submit(verdict, family, column, scratch).result().partition(": ")
                cells.append(word)
                reasons |= {f"{family} is refused with this message: {reason}.": None} if reason else {}
            lines.append(f"| {family}{', with pictures' * (family in SEEING)} | {' | '.join(cells)} |")
    TABLE.write_text("\n\n".join(["\n".join(lines), *reasons]) + "\n")


if __name__ == "__main__":
    from tests.support import conformance

    conformance._write_table()
