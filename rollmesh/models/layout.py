"""How a model's own files name and lay out its weights, which is how vLLM takes them.

Transformers renames many tensors as it loads them, and stacks experts. The learner and its checkpoints use that form.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from rollmesh.errors import InputError
from rollmesh.models.info import empty_model
from rollmesh.models.tower import tower_names
from rollmesh.models.transformers_compat import converted_rows, loaded_names, stored_form

Tensors = dict[str, torch.Tensor]


class Layout:
    """A name is Transformers', and a key is the files'.

    `names` are the parameters, with tied ones once. `unused` are those of them that text does not pass through.
    `other_keys` are in the files and no parameter's, such as buffers.
    """

    def __init__(self, folder: str) -> None:
        self._model = model = empty_model(folder)
        self._state = model.state_dict()
        self._files = _files_by_key(Path(folder))
        self._keys: dict[str, list[str]] = defaultdict(list)
        self._converted: set[str] = set()
        for key, (name, converted) in loaded_names(model, list(self._files)).items():
            self._keys[name].append(key)
            if converted:
                self._converted.add(name)

        self.untied = False  # the config ties two tensors that differ in the files, and Transformers keeps them apart
        firsts: dict[torch.Tensor, str] = {}
        self.names: list[str] = []
        for name, parameter in model.named_parameters(remove_duplicate=False):
            first = firsts.setdefault(parameter, name)
            if first == name or self._differ(first, name):
                self.names.append(name)
                self.untied |= first != name
            else:
                self._keys[first] += self._keys.pop(name, [])
        self.unused = set(tower_names(model))
        own = {key for name in self.names for key in self._keys[name]}
        self.other_keys = [key for key in self._files if key not in own]

    def first_unwritable(self) -> str | None:
        """A parameter that cannot be put back into the files' form by itself, as when they fuse it with others."""
        for name in self.names:
            keys = self._keys[name]
            if not keys or self.stored(name, self._model.get_parameter(name).data).keys() != set(keys):
                return name
        return None

    def keys(self, name: str) -> list[str]:
        return self._keys[name]

    def stored(self, name: str, tensor: torch.Tensor) -> Tensors:
        """A parameter's value as the files would hold it."""
        if name in self._converted:
            return stored_form(self._model, name, tensor)
        return dict.fromkeys(self._keys[name], tensor)

    def read(self, key: str) -> torch.Tensor:
        with safe_open(self._files[key], "pt") as file:
            return file.get_tensor(key)

    def has_rows(self) -> bool:
        """Whether `read_rows` and `read_buffers` give all that `from_pretrained` would.

        It also unpacks, unties, splits what the files fuse, draws what they lack, and refuses a wrong shape.
        """
        config = self._model.config
        if any(getattr(one, "quantization_config", None) for one in (config, config.get_text_config())):
            return False
        names = [*self.names, *_stored_buffers(self._model)]
        return not self.untied and all(map(self._fits, names))

    def read_rows(self, name: str, rows: slice) -> torch.Tensor:
        """Part of a parameter. It may be a view of the file."""
        if name not in self._converted:
            key = self._keys[name][0]
            with safe_open(self._files[key], "pt") as file:
                return file.get_slice(key)[rows]
        tensor = converted_rows(self._model, name, self._keys[name], self.read, rows)
        if tensor.shape != self._state[name][rows].shape:
            raise InputError(f"model.path: the files' tensors for {name} do not have the shape that config.json gives")
        return tensor

    def read_buffers(self, model: Any) -> None:
        for name in _stored_buffers(self._model):
            stored = self.read_rows(name, slice(None)) if name in self._converted else self.read(self._keys[name][0])
            model.get_buffer(name).copy_(stored)

    def _fits(self, name: str) -> bool:
        keys = self._keys[name]
        if not keys or name in self._converted:
            return bool(keys)
        with safe_open(self._files[keys[0]], "pt") as file:
            return file.get_slice(keys[0]).get_shape() == list(self._state[name].shape)

    def _differ(self, first: str, second: str) -> bool:
        one, other = self._keys[first], self._keys[second]
        return bool(one and other) and not torch.equal(self.read(one[0]), self.read(other[0]))


def _stored_buffers(model: Any) -> list[str]:
    stored = model.state_dict()
    return [name for name, _ in model.named_buffers() if name in stored]


def _files_by_key(folder: Path) -> dict[str, Path]:
    """As Transformers chooses them. Mistral's folders hold a second copy of the weights, under other names."""
    paths = [folder / "model.safetensors"]
    if not paths[0].exists():
        index = json.loads((folder / "model.safetensors.index.json").read_text())
        paths = [folder / name for name in sorted(set(index["weight_map"].values()))]
    files: dict[str, Path] = {}
    for path in paths:
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path)
    return files
