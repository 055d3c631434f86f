"""The part of a model that reads pictures or sound."""

from typing import Any


def tower_names(model: Any) -> list[str]:
    """The parameters that text never reaches. A language model has none."""
    if getattr(model.config, "vision_config", None) is None:
        return []
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return [name for name, parameter in model.named_parameters() if parameter not in language]
