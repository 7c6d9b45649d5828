"""Random actions that the masks allow."""

import numpy as np

from asyncrl.envs.agent_steps import AGENT_ACTIONS, AgentAction
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import TERMINATED
from asyncrl.envs.spaces import BoxLeaf, DiscreteLeaf, EnvSpec
from asyncrl.episodes.chunks import Array, Columns


def random_actions(spec: EnvSpec, latest: Results, random: np.random.Generator) -> Columns:
    """For the slots of one instance."""
    if spec.agents is None:
        return _within_masks(spec, latest.masks, random)
    column = np.empty(1, object)
    column[0] = []
    for agents in latest.agents:
        actions = agents.codec.pack_actions(_within_masks(agents.codec.spec, agents.rows.masks, random))
        for step, action in zip(agents.steps, actions, strict=True):
            if step.outcome < TERMINATED:
                column[0].append(AgentAction(step.agent_number, step.agent, step.codec_key, action))
    return {AGENT_ACTIONS: column}


def _within_masks(spec: EnvSpec, masks: Array, random: np.random.Generator) -> Columns:
    actions, scores = {}, iter(np.split(masks + random.random(masks.shape), spec.mask_starts[1:], axis=1))
    for leaf in spec.action.leaves:
        if isinstance(leaf, DiscreteLeaf):
            values = np.stack([next(scores).argmax(1) + start for start in leaf.starts], 1)
        else:
            assert isinstance(leaf, BoxLeaf)
            low, high = np.array(leaf.low), np.array(leaf.high)
            values = random.uniform(low.clip(-1e3, 1e3), high.clip(-1e3, 1e3), (len(masks), leaf.size))
            values = values.clip(low, high)
        actions[leaf.name] = values.reshape(len(masks), *leaf.shape).astype(leaf.dtype)
    return actions
