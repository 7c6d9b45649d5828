"""A policy as a file that runs without asyncrl."""

import importlib.util
import io
import json
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from asyncrl.envs.checks import MASK_KEY
from asyncrl.envs.spaces import ChoiceLeaf, Leaf
from asyncrl.errors import ConfigError
from asyncrl.policies.encoders import Tensors
from asyncrl.policies.policy import Policy

EXPORT_VERSION = 1
_EXAMPLE_BATCH = 2  # torch would take a batch of 1 for a constant


class _Standalone(nn.Module):
    """Takes and returns batches that are nested like the env's spaces."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        spec = policy.spec
        self._mask_leaves = [leaf for leaf in spec.observation.leaves if leaf.path[:1] == (MASK_KEY,)]
        self.takes_mask = bool(policy.has_seen_masks) and not self._mask_leaves

    def forward(self, observation: Any, action_mask: Tensor | None = None) -> Any:
        spec = self.policy.spec
        columns = {leaf.name: leaf.pick(observation) for leaf in spec.observation.leaves}
        if self._mask_leaves and spec.mask_size:
            action_mask = self._mask_in(columns)
        return spec.action.nest(
            self.policy.forward(columns, None if action_mask is None else action_mask > 0)
        )

    def _mask_in(self, columns: Tensors) -> Tensor:
        flat = {leaf.path[1:]: columns[leaf.name].flatten(1).float() for leaf in self._mask_leaves}
        pieces = list(flat.values())
        only_some_actions = sum(piece.shape[1] for piece in pieces) != self.policy.spec.mask_size
        if only_some_actions:
            ones = pieces[0][:, :1] * 0 + 1
            pieces = [
                piece
                for leaf in self.policy.spec.action.choices
                for piece in [p for path, p in flat.items() if path[: len(leaf.path)] == leaf.path]
                or [ones.expand(-1, sum(leaf.sizes))]
            ]
        return torch.cat(pieces, 1)


def export_policy(policy: Policy, kind: Literal["pt2", "onnx"]) -> bytes:
    """A torch.export or ONNX file's content: raw observations in, greedy env-ready actions out."""
    if kind == "onnx" and not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ConfigError("exporting to ONNX needs the onnx extra: pip install onnx onnxscript")
    spec, module = policy.spec, _Standalone(policy).eval()
    arguments = [spec.observation.nest({leaf.name: _example(leaf) for leaf in spec.observation.leaves})]
    if module.takes_mask:
        arguments.append(torch.ones(_EXAMPLE_BATCH, spec.mask_size, dtype=torch.bool))
    batch = torch.export.Dim("batch", min=1)
    shapes = tree_map(lambda _: {0: batch}, tuple(arguments))
    program = torch.export.export(module, tuple(arguments), dynamic_shapes=shapes)

    if kind == "pt2":
        file = io.BytesIO()
        torch.export.save(
            program, file, extra_files={"asyncrl.json": json.dumps({"version": EXPORT_VERSION})}
        )
        return file.getvalue()
    inputs = [_plain_name(leaf) for leaf in spec.observation.leaves] + [MASK_KEY] * module.takes_mask
    outputs = [_plain_name(leaf) for leaf in spec.action.leaves]
    converted = torch.onnx.export(program, input_names=inputs, output_names=outputs, verbose=False)
    assert converted is not None
    converted.model.metadata_props["asyncrl_version"] = str(EXPORT_VERSION)
    content: bytes = converted.model_proto.SerializeToString()
    return content


def _example(leaf: Leaf) -> Any:
    values = (
        torch.tensor(leaf.starts).reshape(leaf.shape)
        if isinstance(leaf, ChoiceLeaf)
        else torch.ones(leaf.shape)
    )
    return torch.stack([values] * _EXAMPLE_BATCH).to(getattr(torch, leaf.dtype))


def _plain_name(leaf: Leaf) -> str:
    """Such as `observation.arm.0`."""
    return ".".join(map(str, (leaf.name.partition("[")[0], *leaf.path)))
