"""What the mesh needs to know about a model, found once so that most processes never load it."""

import json
import logging
import os
import sys
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from rollmesh.config.explain import nearest
from rollmesh.config.schema import (
    Adapter,
    AlgorithmConfig,
    CriticConfig,
    LearnerConfig,
    ModelConfig,
    Task,
    TeacherConfig,
)
from rollmesh.errors import InputError
from rollmesh.models.chat_template import as_one, ends_of_replies, read_template
from rollmesh.models.positions import longest_context
from rollmesh.models.targets import lora_targets
from rollmesh.models.transformers_compat import forget_conversions
from rollmesh.utils.process_tuning import without_torch
from rollmesh.utils.redaction import describe

_FILES = ["*.json", "*.safetensors", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
TRIAL_IMAGE_SIDE = 128  # of the picture in the start-up comparison
_UNSTATED_CONTEXT = 8192
# The models whose use of image features `models/vision.py` knows. The values are defaults for the processor: splitting
# would enlarge even a small picture to 17 tiles.
VISION_MODELS: dict[str, dict[str, Any]] = {
    "gemma3": {},
    "idefics3": {"do_image_splitting": False},
    "qwen2_5_vl": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
    "qwen3_vl": {},
    "qwen3_vl_moe": {},
}
BIDIRECTIONAL_IMAGES = {"gemma3"}  # in these, the features of an image attend to each other


class ModelSettings(Protocol):
    """The slice of the config that says which models a run loads, and how."""

    @property
    def model(self) -> ModelConfig: ...
    @property
    def algorithm(self) -> AlgorithmConfig: ...
    @property
    def critic(self) -> CriticConfig: ...
    @property
    def learner(self) -> LearnerConfig: ...
    @property
    def teacher(self) -> TeacherConfig: ...


@dataclass(frozen=True)
class ModelInfo:
    """`tokenizer` is the content of a tokenizer.json; `template_vars` go to the chat template.

    Only a model that sees has an `image_token`. One that is published as a language model too has `optional_images`:
    where pictures cannot work it goes without them, and `why_text_only` has the reason. A dry run's stand-in `imitates`
    the chat template and variables of the real model, which say how its replies are read. Past `special_length` tokens,
    attention works differently, as with a sliding window. A learner publishes a `trained` model's weights,
    and those of another may come `from_checkpoint`. The folder of a `weightless` one has only the small files: the
    learner then builds the model and leaves its weights unset, so that its memory can be counted.
    Where a run's tasks bound them, no picture is longer than `max_image_side`, and no call has more than `max_images`.
    """

    name: str
    folder: str
    tokenizer: str = field(repr=False)
    template: str = field(repr=False)
    template_vars: dict[str, Any]
    stop_ids: tuple[int, ...]
    context: int
    dtype: str = "auto"
    image_token: str | None = None
    processor_kwargs: dict[str, Any] = field(default_factory=dict)
    freeze_vision: bool = False
    adapter: Adapter | None = None
    imitates: tuple[str, dict[str, Any]] | None = field(default=None, repr=False)
    optional_images: bool = False
    why_text_only: str = ""
    special_length: int = 0
    trained: bool = False
    from_checkpoint: bool = False
    weightless: bool = False
    max_image_side: int | None = None
    max_images: int | None = None

    def text_only(self, reason: str) -> "ModelInfo":
        return replace(self, image_token=None, why_text_only=reason)

    def shown_by(self, tasks: Collection[Task]) -> "ModelInfo":
        """A task that sets no bound may show any picture, or any number of them."""
        sides, counts = [task.images.max_side or 0 for task in tasks], [task.images.keep or 0 for task in tasks]
        return replace(
            self,
            max_image_side=max(*sides, TRIAL_IMAGE_SIDE) if all(sides) else None,
            max_images=max(counts) if all(counts) else None,
        )

    def local_folder(self) -> str:
        """The model's files on this node. Another node downloads the same revision."""
        if os.path.isdir(self.folder):
            return self.folder
        if os.path.isabs(self.name):
            raise InputError(f"model.path: this node has no folder {self.name}; every node needs it")
        return self.name if os.path.isdir(self.name) else _download(self.name, Path(self.folder).name)


def load_pretrained(folder: str, dtype: Any, **options: Any) -> Any:
    """In evaluation mode, for the learner too: with dropout, its log-probs would not be the sampler's."""
    kind, config = _architecture(folder)
    if not packed_format(config):
        return kind.from_pretrained(folder, dtype=dtype, **options).eval()
    from transformers.quantizers import AutoQuantizationConfig

    settings = AutoQuantizationConfig.from_dict(config.quantization_config | {"dequantize": True})
    model = kind.from_pretrained(folder, dtype=dtype, **options | {"quantization_config": settings})
    forget_conversions(model)
    for parameter in model.parameters():  # the unpacked ones come as bfloat16, whatever was asked for
        parameter.data = parameter.data.to(dtype)
    return model.eval()


def packed_format(config: Any) -> str | None:
    """The format of published weights that have no gradient, and are written out as plain numbers on loading."""
    method = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    return method if method in ("mxfp4", "fp8") else None


def empty_model(folder: str, **options: Any) -> Any:
    """The model's layers, without weights."""
    import torch

    kind, config = _architecture(folder)
    with torch.device("meta"):
        return kind.from_config(config, **options)


def _architecture(folder: str) -> tuple[Any, Any]:
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    config = AutoConfig.from_pretrained(folder)
    return AutoModelForImageTextToText if config.model_type in VISION_MODELS else AutoModelForCausalLM, config


def critic_model(config: ModelSettings, policy: ModelInfo) -> ModelInfo:
    """A separate critic is loaded as the policy is: with its adapter settings, its dtype and its processor's."""
    path = config.critic.path
    return _reader_of(policy, "critic.path", path, config.model) if path else policy


def teacher_model(config: ModelSettings, policy: ModelInfo) -> ModelInfo:
    """It has no adapter, whatever the policy has."""
    path = config.teacher.path
    assert path
    if any(Path(path, name).expanduser().exists() for name in ("run.json", "checkpoint.json")):
        raise InputError(
            f"teacher.path: {path} is a run or a checkpoint; give the folder that `rollmesh export` writes"
        )
    plain = {"lora_rank": 0, "lora_alpha": None, "lora_targets": None, "quantization": "none"}
    teacher = _reader_of(policy, "teacher.path", path, config.model.model_copy(update=plain))
    if not policy.weightless and (lacking := _added_tokens(policy) - _added_tokens(teacher)):
        raise _other_tokenizer("teacher.path", path, policy, f" (it lacks {min(lacking)[1]} as id {min(lacking)[0]})")
    return replace(teacher, adapter=None)


def _reader_of(policy: ModelInfo, key: str, path: str, settings: ModelConfig) -> ModelInfo:
    """A further model, which is given the policy's tokens. `key` is the setting that named it."""
    if policy.weightless:
        return replace(policy, name=path, folder=locate_config(os.path.expanduser(path), key))
    try:
        other = inspect_model(settings.model_copy(update={"path": os.path.expanduser(path)}))
    except InputError as error:
        raise InputError(f"{key}: {str(error).removeprefix('model.path: ')}") from None
    if json.loads(other.tokenizer)["model"] != json.loads(policy.tokenizer)["model"]:
        raise _other_tokenizer(key, path, policy)
    if policy.why_text_only and other.optional_images:
        other = other.text_only(policy.why_text_only)
    if other.image_token != policy.image_token:
        raise InputError(f"{key}: {path} does not read images as {policy.name} does")
    if other.context < policy.context:
        raise InputError(f"{key}: {path} takes {other.context} tokens at most; lower model.max_context to that")
    return other


def _other_tokenizer(key: str, path: str, policy: ModelInfo, how: str = "") -> InputError:
    advice = "Choose a model of the same family"
    if key == "teacher.path":
        advice += "; or play it with `rollmesh eval eval.rows=train`, and give that folder as data.demos"
    return InputError(
        f"{key}: {path} has another tokenizer than {policy.name}, whose tokens it must read{how}. {advice}"
    )


def _added_tokens(model: ModelInfo) -> set[tuple[int, str]]:
    return {(token["id"], token["content"]) for token in json.loads(model.tokenizer)["added_tokens"]}


def check_models(config: ModelSettings, model: ModelInfo) -> ModelInfo:
    """Refuse what the learner would only find out once it has started. Returns the model as it can be trained."""
    learner = config.learner
    if learner.backend == "deepspeed":
        if not find_spec("deepspeed"):
            raise InputError("learner.backend=deepspeed needs DeepSpeed; install rollmesh's deepspeed extra")
        # A worker without an image skips the tower, and ZeRO's collectives follow the order of the layers that ran.
        if model.image_token and (learner.zero_stage == 3 or not model.freeze_vision):
            limit = (
                "DeepSpeed trains a vision model only with learner.zero_stage=2, and model.freeze_vision=true or LoRA; "
                "learner.backend=fsdp has no such limit"
            )
            if not model.optional_images:
                raise InputError(limit)
            model = model.text_only(limit)
    if config.algorithm.has_critic and config.critic.kind == "separate":
        critic_model(config, model)
    if config.teacher.path:
        teacher_model(config, model)
    return model


def inspect_model(config: ModelConfig) -> ModelInfo:
    """Fetch the model if need be, and read all but its weights."""
    folder = locate_model(config.path)
    inspect = partial(_inspect, config, folder)
    if "torch" in sys.modules or config.adapter or _may_see(folder):
        return inspect()
    # A `Renderer` comes next, and needs Transformers in this process.
    return without_torch(inspect, meanwhile=partial(import_module, "transformers")) or inspect()


def outline_model(config: ModelConfig) -> ModelInfo:
    """The model without its weights, which are not fetched. A language model needs no file but its config."""
    from transformers import AutoConfig

    folder = locate_config(config.path, "model.path")
    if _may_see(folder):
        return replace(_inspect(config, folder), weightless=True)
    try:
        context = _context(config, AutoConfig.from_pretrained(folder))
    except Exception as error:
        raise InputError(f"model.path: cannot read {config.path}: {describe(error).splitlines()[0]}") from None
    return ModelInfo(
        config.path, folder, "", "", {}, (), context, config.dtype, adapter=config.adapter, weightless=True
    )


def _context(config: ModelConfig, architecture: Any) -> int:
    limit = longest_context(architecture.get_text_config())
    return min(filter(None, [config.max_context, limit]), default=_UNSTATED_CONTEXT)


def _may_see(folder: str) -> bool:
    with suppress(OSError):  # `_inspect` reports it
        described = (Path(folder) / "config.json").read_text(errors="replace")
        return any(f'"{kind}"' in described for kind in VISION_MODELS)
    return True


def _inspect(config: ModelConfig, folder: str) -> ModelInfo:
    from transformers import AutoConfig, AutoTokenizer, GenerationConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    library = logging.getLogger("transformers")
    level = library.level
    library.setLevel(logging.ERROR)  # no log file is open yet, and the workers give the same warnings again
    try:
        architecture = AutoConfig.from_pretrained(folder)
        tokenizer = AutoTokenizer.from_pretrained(folder)
        backend = tokenizer.backend_tokenizer
        sees = architecture.model_type in VISION_MODELS
        optional = sees and architecture.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        processor, why_text_only = _processor(folder, optional) if sees else (None, "")
        has_own = (Path(folder) / "generation_config.json").exists()
        generation = GenerationConfig.from_pretrained(folder) if has_own else architecture.get_text_config()
    except Exception as error:
        raise InputError(f"model.path: cannot read {config.path}: {describe(error).splitlines()[0]}") from None
    finally:
        library.setLevel(level)
    if not processor and architecture.model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise InputError(
            f"model.path: {config.path} is a {architecture.model_type} model, not a causal language model or one of "
            f"the vision models {', '.join(VISION_MODELS)}"
        )
    known = processor.image_processor.valid_kwargs.__annotations__ if processor else {}
    if unknown := config.processor_kwargs.keys() - known:
        hint = nearest(min(unknown), known) if processor else f"; {config.path} takes no images"
        raise InputError(f"unknown key model.processor_kwargs.{min(unknown)}{hint}")
    if processor and processor.chat_template and not (optional and tokenizer.chat_template):
        tokenizer.chat_template = processor.chat_template
    if config.chat_template:
        tokenizer.chat_template = read_template("model.chat_template", config.chat_template)
    if not tokenizer.chat_template:
        raise InputError(
            f"model.path: {config.path} has no chat template; use an instruction-tuned model, or model.chat_template"
        )

    if config.stop_tokens is None:
        ends = generation.eos_token_id
        stop_ids = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])} - {None}
        if config.chat_template:
            stop_ids |= ends_of_replies(tokenizer, config.chat_template_kwargs)
    else:
        stop_ids = {_single_token(backend, token) for token in config.stop_tokens}

    if optional and processor and not _shows_images(tokenizer, processor.image_token):
        why_text_only = "its chat template has no place for images"
    context = _context(config, architecture)
    if config.adapter:
        lora_targets(empty_model(folder), config.adapter.targets)
    if config.quantization != "none" and not find_spec("bitsandbytes"):
        raise InputError("model.quantization needs bitsandbytes; install rollmesh's 4bit extra")
    return ModelInfo(
        name=config.path,
        folder=folder,
        tokenizer=backend.to_str(),
        template=as_one(tokenizer.chat_template),
        template_vars={**tokenizer.special_tokens_map, **config.chat_template_kwargs},
        stop_ids=tuple(sorted(stop_ids)),
        context=context,
        dtype=config.dtype,
        image_token=processor.image_token if processor and not why_text_only else None,
        processor_kwargs={**VISION_MODELS.get(architecture.model_type, {}), **config.processor_kwargs},
        freeze_vision=config.freeze_vision or bool(config.adapter),
        adapter=config.adapter,
        optional_images=optional,
        why_text_only=why_text_only,
        special_length=_special_length(architecture.get_text_config(), context),
    )


def _special_length(config: Any, context: int) -> int:
    """The longest window or chunk of its layers that a run can reach."""
    kinds = set(getattr(config, "layer_types", None) or ["sliding_attention"])
    lengths: list[Any] = [
        "sliding_attention" in kinds and getattr(config, "sliding_window", None),
        "chunked_attention" in kinds and getattr(config, "attention_chunk_size", None),
        "linear_attention" in kinds and (getattr(config, "mamba_chunk_size", None) or 64),
    ]
    return max((length for length in lengths if length and length < context), default=0)


def stand_in_model(config: ModelConfig) -> ModelInfo:
    """For dry runs: a token for each byte or image, a plain template and no weights."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|end|>", "<|image|>"])
    # By subscript, as models' own templates do it: Jinja's sandbox makes attributes and calls several times as slow.
    content = "{% for part in m['content'] %}{{ part['text'] if 'text' in part else '<|image|>' }}{% endfor %}"
    template = "{% for m in messages %}{{ m['role'] }}: " + content + "<|end|>{% endfor %}assistant: "
    stop_ids, context = (len(alphabet),), config.max_context or 2**31
    return ModelInfo("scripted", "", tokenizer.to_str(), template, {}, stop_ids, context, image_token="<|image|>")


def locate_model(path: str) -> str:
    """The folder with the model's files. A hub model that is cached whole is used without asking the hub."""
    if os.path.isdir(path):
        folder = os.path.abspath(path)
    elif path.startswith((".", "/", "~")) or os.path.exists(path):
        raise InputError(f"model.path: {path} is not a folder")
    else:
        folder = _cached(path) or _download(path)
    if not any(Path(folder).glob("*.safetensors")) or not (Path(folder) / "config.json").exists():
        raise InputError(f"model.path: {path} holds no model (config.json and weights as safetensors)")
    return folder


def locate_config(path: str, key: str) -> str:
    """A folder with the model's small files. `key` is the setting that named it."""
    from huggingface_hub import snapshot_download

    if os.path.isdir(path):
        folder = os.path.abspath(path)
    elif path.startswith((".", "/", "~")) or os.path.exists(path):
        raise InputError(f"{key}: {path} is not a folder")
    else:
        try:
            folder = _cached(path) or snapshot_download(
                path, allow_patterns=_FILES, ignore_patterns=["*/*", "*.safetensors"]
            )
        except Exception as error:
            reason = describe(error).splitlines()[0][:200]
            raise InputError(f"{key}: {path} is no folder, and the hub did not give it ({reason})") from None
    if not Path(folder, "config.json").exists():
        raise InputError(f"{key}: {path} has no config.json")
    return folder


def _cached(name: str) -> str | None:
    from huggingface_hub import snapshot_download

    try:
        folder = Path(snapshot_download(name, allow_patterns=_FILES, local_files_only=True))
        index = folder / "model.safetensors.index.json"
        weights = json.loads(index.read_text())["weight_map"].values() if index.exists() else ["model.safetensors"]
    except (OSError, ValueError):
        return None
    whole = all((folder / file).exists() for file in {*weights, "config.json", "tokenizer_config.json"})
    return str(folder) if whole else None


def _download(name: str, revision: str | None = None) -> str:
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, revision=revision, allow_patterns=_FILES, ignore_patterns=["*/*"])
    except Exception as error:
        reason = describe(error).splitlines()[0][:200]
        raise InputError(f"model.path: {name} is no folder, and the hub did not give it ({reason})") from None


def _processor(folder: str, optional: bool) -> tuple[Any, str]:
    """The processor; or None, and why not."""
    from transformers import AutoProcessor

    try:
        return AutoProcessor.from_pretrained(folder), ""
    except (ImportError, OSError, ValueError, AttributeError) as error:
        reason = " ".join(str(error).split())[:200]  # an ImportError has the package's name after a blank line
        if not optional:
            raise InputError(reason) from None
        return None, f"its processor does not load: {reason}"


def _shows_images(tokenizer: Any, image_token: str) -> bool:
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "Look."}]}]
    try:
        return image_token in tokenizer.apply_chat_template(chat, tokenize=False)
    except Exception:  # a template for text may fail on a list of parts in any way
        return False


def _single_token(tokenizer: Any, text: str) -> int:
    ids = tokenizer.encode(text, add_special_tokens=False).ids
    if len(ids) != 1:
        raise InputError(f"model.stop_tokens: {text!r} is {len(ids)} tokens, and should be one")
    return ids[0]
