"""A model as the learner runs it: a tree goes in, and logits, values or both come out."""

from typing import Any

import torch
from torch import nn

from rollmesh.adapters import load_policy
from rollmesh.kernels import speed_up_linears
from rollmesh.learner.attention import takes_trees, tree_logits
from rollmesh.learner.tree import Tree
from rollmesh.learner.vision import Vision
from rollmesh.models import ModelInfo


class Network(nn.Module):
    """What is `trained` is held in float32, and a backend makes it compute in `dtype`. The rest is held in `dtype`."""

    def __init__(self, info: ModelInfo, device: torch.device, dtype: torch.dtype, trained: bool = True) -> None:
        super().__init__()
        self.dtype, self.adapted = dtype, info.adapter is not None
        held = torch.float32 if trained and not self.adapted else dtype
        self.model: Any = load_policy(info.local_folder(), held, info.adapter, device)
        if not trained:
            self.model.requires_grad_(False)
        frozen = info.freeze_vision or not trained
        self.vision = Vision(info, self.model, frozen) if info.image_token else None
        if device.type == "cpu":
            speed_up_linears(self.model)
        self.takes_trees = takes_trees(self.model)
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        self.value_head: nn.Linear | None = None
        self._hidden: list[torch.Tensor] = []

    def add_value_head(self, keep_logits: bool) -> None:
        """It reads what the output layer reads, and starts from zero, so that the first advantages are the returns."""
        self.value_head = nn.Linear(self.model.get_output_embeddings().in_features, 1)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)
        if not keep_logits:
            self.model.set_output_embeddings(nn.Identity())
        self.model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: self._hidden.append(inputs[0]))

    def forward(self, tree: Tree, nodes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """The logits that follow these nodes; with a value head, then their values."""
        logits = tree_logits(self.model, tree, nodes, self.dtype, self.vision)
        if self.value_head is None:
            return (logits,)
        hidden = self._hidden.pop()[0]
        return logits, self.value_head(hidden if len(hidden) == len(nodes) else hidden[nodes])[:, 0].float()

    def body(self) -> dict[str, nn.Parameter]:
        """The model's weights that checkpoints and the sampler take, by Transformers' names: all, or the adapter's."""
        return {name: one for name, one in self.model.named_parameters() if one.requires_grad or not self.adapted}

    def head(self) -> dict[str, nn.Parameter]:
        return dict(self.value_head.named_parameters("value_head")) if self.value_head else {}

    def groups(self) -> list[dict[str, Any]]:
        """For an optimizer: the body, and then the value head, which has a learning rate of its own."""
        parts = ([one for one in part.values() if one.requires_grad] for part in (self.body(), self.head()))
        return [{"params": part} for part in parts if part]

    def forget_features(self) -> None:
        if self.vision:
            self.vision.forget_features()
