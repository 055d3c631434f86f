"""A model as the learner runs it: a tree goes in, and scores, values or both come out."""

import operator
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from rollmesh.learner.chunked_logits import Scorer, slice_head
from rollmesh.models.cpu_kernels import speed_up_linears
from rollmesh.models.prefix_tree import Tree
from rollmesh.models.sparse_attention import Sharing
from rollmesh.models.tower import tower_names
from rollmesh.models.tree_attention import Judge, choose_masking, shares_keys, tree_inputs

if TYPE_CHECKING:
    from rollmesh.models.vision import Vision


class Network(nn.Module):
    """What is trained is held in float32, and a backend makes it compute in `dtype`. `adapted` is for LoRA."""

    def __init__(
        self,
        model: Any,
        device: torch.device,
        dtype: torch.dtype,
        adapted: bool = False,
        vision: "Vision | None" = None,
        judge: Judge = operator.call,
    ) -> None:
        super().__init__()
        self.model, self.dtype, self.adapted, self.vision = model, dtype, adapted, vision
        if vision is None:  # DeepSpeed would keep Adam's state for a tower that is never used, and decay it
            for name in tower_names(model):
                model.get_parameter(name).requires_grad_(False)
        if device.type == "cpu":
            speed_up_linears(model)
        self.masking = choose_masking(model, device, dtype, judge)
        self.takes_trunks = self.masking in ("flex", "blocks") and judge(partial(shares_keys, model))
        self.sliced = slice_head(model, judge)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
        self.value_head: nn.Linear | None = None
        self._has_logits = True

    def add_value_head(self, keep_logits: bool) -> None:
        """It reads the last hidden states, and starts from zero, so that the first advantages are the returns."""
        self.value_head = nn.Linear(self.model.get_output_embeddings().in_features, 1)
        for parameter in self.value_head.parameters():
            nn.init.zeros_(parameter)
        if not keep_logits:
            self.model.set_output_embeddings(nn.Identity())
            self._has_logits = False

    def forward(
        self, tree: Tree, nodes: torch.Tensor, scorer: Scorer, sharing: Sharing | None = None
    ) -> tuple[torch.Tensor, ...]:
        """What `scorer` makes of the logits that follow these nodes, and then their values; as far as it has each."""
        ahead = self.vision.lookahead(tree.tokens) if self.vision else None
        inputs = tree_inputs(self.model.config, tree, self.masking, nodes.device, self.dtype, ahead)
        if self.vision and (steps := self.vision.rotary_steps(tree.tokens)):
            offsets, moves = steps
            positions = torch.from_numpy(offsets + tree.sums_above(moves))
            inputs["position_ids"] = positions[:, None, tree.cached :].to(nodes.device)
        if sharing:
            inputs["sharing"] = sharing
        if self.sliced:
            hidden = self.model.base_model(**inputs).last_hidden_state[0, nodes]
            scores = self.model.get_output_embeddings()(hidden, scorer) if self._has_logits else ()
        else:
            output = self.model(**inputs, logits_to_keep=nodes, output_hidden_states=bool(self.value_head))
            logits = output.logits[0]
            logits = logits if len(logits) == len(nodes) else logits[nodes]  # a few models ignore logits_to_keep
            scores = scorer(logits, lambda rows: rows) if self._has_logits else ()
            hidden = output.hidden_states[-1][0, nodes] if self.value_head else None
        return (*scores, self.value_head(hidden)[:, 0].float()) if self.value_head else scores

    def body(self) -> dict[str, nn.Parameter]:
        """The model's weights that checkpoints and the sampler take, by Transformers' names: all, or the adapter's."""
        return {
            name: parameter
            for name, parameter in self.model.named_parameters()
            if parameter.requires_grad or not self.adapted
        }

    def head(self) -> dict[str, nn.Parameter]:
        return dict(self.value_head.named_parameters("value_head")) if self.value_head else {}

    def groups(self) -> list[dict[str, Any]]:
        """For an optimizer: the body, and then the value head, which has a learning rate of its own."""
        parts = (
            [parameter for parameter in part.values() if parameter.requires_grad] for part in (self.body(), self.head())
        )
        return [{"params": part} for part in parts if part]

    def forget_features(self) -> None:
        if self.vision:
            self.vision.forget_features()
