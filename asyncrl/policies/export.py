"""A policy as a file that runs without asyncrl."""

import importlib.util
import io
import json
from itertools import count, islice
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from asyncrl.compute.tensors import Tensors
from asyncrl.envs.spaces import MASK_KEY, MASKS_KEY, EnvSpec, Leaf
from asyncrl.envs.validation import find_mask, mask_numbers
from asyncrl.errors import ConfigError
from asyncrl.policies.custom import example_columns
from asyncrl.policies.policy import Policy

EXPORT_VERSION = 1
_ABOUT_FILE, _VERSION_KEY = "asyncrl.json", "asyncrl_version"
_MASK_PATHS = (MASK_KEY,), (MASKS_KEY,)


class _Standalone(nn.Module):
    """Takes and returns batches that are nested like the env's spaces.

    Its arguments are the observation; then `action_mask`, if that is not part of it; then, for a recurrent
    policy, `reward` and `memory`. That is the recurrent state as one flat vector for each row, zeros at an
    episode's start, and the new one is returned after the action.
    """

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        spec = policy.spec
        self._mask_leaves = [leaf for leaf in spec.observation.leaves if leaf.path[:1] in _MASK_PATHS]
        self.takes_mask = bool(policy.has_seen_masks) and not self._mask_leaves
        self._mask_columns = _mask_columns(spec, self._mask_leaves)
        self._initial = policy.initial_state()
        self.memory_size = sum(value.numel() for value in self._initial.values())

    def forward(self, observation: Any, *rest: Tensor) -> Any:
        spec = self.policy.spec
        columns = {leaf.name: leaf.pick(observation) for leaf in spec.observation.leaves}
        mask = rest[0] if self.takes_mask else None
        if self._mask_columns:
            pieces = [columns[leaf.name].reshape(-1, leaf.size).float() for leaf in self._mask_leaves]
            mask = torch.cat([torch.ones_like(pieces[0][:, :1]), *pieces], 1)[:, self._mask_columns]
        reward, memory = (rest[-2], self._unpacked(rest[-1])) if self.memory_size else (None, {})
        actions, memory = self.policy.forward(columns, None if mask is None else mask > 0, reward, memory)
        return (spec.action.nest(actions), self._packed(memory)) if memory else spec.action.nest(actions)

    def _unpacked(self, flat: Tensor) -> Tensors:
        pieces = flat.split_with_sizes([value.numel() for value in self._initial.values()], 1)
        return {
            name: (piece.reshape(-1, *initial.shape) + initial).to(initial.dtype)
            for (name, initial), piece in zip(self._initial.items(), pieces, strict=True)
        }

    def _packed(self, memory: Tensors) -> Tensor:
        changes = (memory[name].double() - initial.double() for name, initial in self._initial.items())
        return torch.cat([change.reshape(change.shape[0], -1) for change in changes], 1)


def _mask_columns(spec: EnvSpec, leaves: list[Leaf]) -> list[int]:
    """Where each entry of the flat mask is, among a column of ones and then these leaves' columns."""
    if not (leaves and spec.mask_size):
        return []
    numbers, numbered = count(2), dict.fromkeys(leaf.name for leaf in spec.observation.leaves)
    numbered |= {leaf.name: list(islice(numbers, leaf.size)) for leaf in leaves}
    mask = find_mask(spec.observation.nest(numbered), None)
    return [int(number) - 1 for number in mask_numbers(spec, mask)]


def export_policy(policy: Policy, kind: Literal["pt2", "onnx"] = "pt2") -> bytes:
    """A torch.export or ONNX file's content: raw observations in, greedy env-ready actions out."""
    if kind == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ConfigError("exporting to ONNX needs the onnx extra: pip install onnx onnxscript")
    spec, module = policy.spec, _Standalone(policy).eval()
    extras = {MASK_KEY: torch.ones(2, spec.mask_size, dtype=torch.bool)} if module.takes_mask else {}
    if module.memory_size:
        extras["reward"] = torch.zeros(2)
        extras["memory"] = torch.zeros(2, module.memory_size, dtype=torch.float64)
    arguments = [spec.observation.nest(example_columns(spec.observation)), *extras.values()]
    batch = torch.export.Dim("batch", min=1)
    shapes = tree_map(lambda _: {0: batch}, (arguments[0], tuple(arguments[1:]))[: 1 + bool(extras)])
    program = torch.export.export(module, tuple(arguments), dynamic_shapes=shapes)

    if kind == "pt2":
        file = io.BytesIO()
        about = {"version": EXPORT_VERSION, "memory_size": module.memory_size}
        torch.export.save(program, file, extra_files={_ABOUT_FILE: json.dumps(about)})
        return file.getvalue()
    inputs = [_plain_name(leaf) for leaf in spec.observation.leaves] + list(extras)
    outputs = [_plain_name(leaf) for leaf in spec.action.leaves] + ["next_memory"] * bool(module.memory_size)
    converted = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    assert converted is not None
    converted.model.metadata_props[_VERSION_KEY] = str(EXPORT_VERSION)
    content: bytes = converted.model_proto.SerializeToString()
    return content


def is_export(path: Path) -> bool:
    """Whether `export_policy` made this file."""
    content = path.read_bytes()
    return _ABOUT_FILE.encode() in content or _VERSION_KEY.encode() in content


def _plain_name(leaf: Leaf) -> str:
    """Such as `observation.arm.0`."""
    return ".".join(map(str, (leaf.name.partition("[")[0], *leaf.path)))
