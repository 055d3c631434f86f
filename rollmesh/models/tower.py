"""The part of a model that reads pictures or sound."""

from typing import Any


def tower_names(model: Any) -> list[str]:
    """The parameters that text never reaches. A language model has none."""
    if getattr(model.config, "vision_config", None) is None:
        return []
    language = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    return [name for name, parameter in model.named_parameters() if parameter not in language]


def tower_modules(model: Any) -> list[Any]:
    """The largest modules that hold only such parameters, such as an encoder and its projector."""
    tower = set(map(model.get_parameter, tower_names(model)))

    def within(module: Any) -> list[Any]:
        own = set(module.parameters())
        if not own & tower:
            return []
        return [module] if own <= tower else [part for child in module.children() for part in within(child)]

    return within(model)
