"""A PettingZoo env, Parallel or AEC, joined to its row of the step buffers and its agent buffer."""

from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from inspect import isawaitable
from time import monotonic
from typing import Any

from asyncrl.config.imports import signature_of
from asyncrl.envs.adapters.gym import NOTHING_TO_DO, GymAdapter, unpack_reset, unpack_step
from asyncrl.envs.adapters.wrappers import mask_method
from asyncrl.envs.agent_steps import AgentBuffers, AgentCodec, AgentStep
from asyncrl.envs.async_env import is_async_env, run_at_once
from asyncrl.envs.shared_memory import IN_RESET, IN_STEP, STARTED, STEP, STEPPED, TERMINATED, TRUNCATED
from asyncrl.envs.spaces import MASK_KEY, NO_SPACE, EnvSpec, describe
from asyncrl.envs.validation import BadData, find_mask, flag

_CODECS_KEPT = 256
_EMPTY: Mapping[Any, Any] = {}


def is_multi_agent(env: Any) -> bool:
    """PettingZoo's spaces are methods, where gymnasium's are values."""
    return callable(getattr(env, "observation_space", None))


def is_aec(env: Any) -> bool:
    """Whether a multi-agent env is an AEC env, rather than a Parallel one."""
    return hasattr(env, "last")


def possible_agents(env: Any) -> list[Any]:
    agents = getattr(env, "possible_agents", None)
    return [] if agents is None else list(agents)


def describe_agents(env: Any) -> EnvSpec:
    agents = possible_agents(env)
    known = {str(agent): describe(env.observation_space(agent), env.action_space(agent)) for agent in agents}
    return EnvSpec(NO_SPACE, NO_SPACE, agents=known)


@dataclass(slots=True)
class _AgentState:
    """One agent, from when it joins an episode until it leaves."""

    number: int
    name: str
    codec: AgentCodec
    observation: bytes = b""


class PettingZooAdapter(GymAdapter):
    """One step takes the actions of all who are to act, and gives an `AgentStep` to all who are next or done.

    A reward is held until its agent's next observation, so that it goes to that agent's last action.
    """

    def _set_up(self, env: Any) -> None:
        self._agent_buffers = AgentBuffers(self._buffers)
        self._advance = self._advance_aec if is_aec(env) else self._advance_parallel
        self._awaits, self._action_masks = is_async_env(env), mask_method(env)
        self._masks_by_agent = bool(self._action_masks and signature_of(self._action_masks).parameters)
        self._codecs: dict[tuple[int, int], tuple[AgentCodec, Any]] = {}
        self._states: dict[Any, _AgentState] = {}
        self._agents: dict[int, Any] = {}
        self._pending_rewards: dict[Any, float] = {}
        self._agent_steps: list[AgentStep] = []
        self._joined, self._reward = 0, 0.0
        self._truncated = False
        self._last_info: Any = None

    def call(self) -> Any:
        command = self._commands[self._row]
        if not command:
            return NOTHING_TO_DO
        self._commands[self._row] = 0
        self._stepping = command == STEP
        self._agent_steps, self._truncated = [], False
        self._begin(IN_STEP if self._stepping else IN_RESET)
        if not self._stepping:
            self._states, self._agents, self._pending_rewards = {}, {}, {}
            self._joined = self._steps = 0
            self._reward = 0.0
        advance: Coroutine[Any, Any, bool] = self._advance(self._actions() if self._stepping else None)
        return advance if self._awaits else run_at_once(advance)

    def record(self, result: Any) -> None:
        """`result` is whether any agent is left."""
        row = self._row
        if not self._stepping and not result:
            raise BadData("reset() left no agent to act")
        if self._stepping and self._reaches_limit() and result:
            self._truncate_all()
            result = False
        self._agent_buffers.write(row, self._agent_steps)
        if not self._stepping:
            self._rewards[row], self._outcomes[row] = 0.0, STARTED
            return
        self._step_s[self._index] = monotonic() - self._since[self._index]
        if not result:
            self._note_final_info(row, self._last_info)
        self._rewards[row], self._reward = self._reward, 0.0
        self._outcomes[row] = STEPPED if result else TRUNCATED if self._truncated else TERMINATED

    def _truncate_all(self) -> None:
        """End every agent's trajectory, in place of asking for the next actions."""
        for step in self._agent_steps:
            if step.outcome == STEPPED:
                step.outcome = TRUNCATED
            if step.outcome == STARTED or step.agent_number in self._agents:
                del self._states[self._agents.pop(step.agent_number)]
        self._agent_steps = [step for step in self._agent_steps if step.outcome != STARTED]
        for agent in list(self._states):
            self._finish(agent, None, None, False)
        self._truncated = True

    def _actions(self) -> dict[Any, Any]:
        actions = {}
        for action in self._agent_buffers.read_actions(self._row):
            agent = self._agents[action.agent_number]
            actions[agent] = self._states[agent].codec.unpack_action(action.action)
        return actions

    async def _advance_parallel(self, actions: dict[Any, Any] | None) -> bool:
        env = self.env
        result = env.reset(seed=self._seed()) if actions is None else env.step(actions)
        result = await result if self._awaits else result
        rewards = terminations = truncations = _EMPTY
        if actions is None:
            observations, infos = unpack_reset(result)
        else:
            observations, rewards, terminations, truncations, infos = unpack_step(result)
        for table in (observations, rewards, terminations, truncations, infos):
            if type(table) is not dict and not isinstance(table, Mapping):
                raise BadData(f"a parallel env must give dicts by agent, not {result!r:.200}")
        for agent, reward in rewards.items():
            self._add_reward(agent, reward)
        present, anyone = dict.fromkeys(env.agents), False
        for agent in self._states | present:
            terminated = flag(terminations.get(agent, False), "terminated")
            if terminated or flag(truncations.get(agent, False), "truncated") or agent not in present:
                self._finish(agent, observations.get(agent), infos.get(agent), terminated)
                continue
            anyone = True
            if agent in observations:
                self._request_action(agent, observations[agent], infos.get(agent))
        if len(self._pending_rewards) > len(present):  # some joined and left within the step
            self._pending_rewards = {a: r for a, r in self._pending_rewards.items() if a in present}
        return anyone

    async def _advance_aec(self, actions: dict[Any, Any] | None) -> bool:
        env, finished = self.env, set()
        result = env.reset(seed=self._seed()) if actions is None else env.step(actions[env.agent_selection])
        if self._awaits:
            await result
        while env.agents:
            agent, last = env.agent_selection, env.last()
            observation, reward, terminated, truncated, info = await last if isawaitable(last) else last
            self._add_reward(agent, reward)
            if not (flag(terminated, "terminated") or flag(truncated, "truncated")):
                self._request_action(agent, observation, info)
                break
            if agent in finished:
                raise BadData(f"agent {agent} is done, and step(None) did not remove it from env.agents")
            finished.add(agent)
            self._finish(agent, observation, info, terminated)
            self._begin(IN_STEP)
            result = env.step(None)
            if self._awaits:
                await result
        for agent in [agent for agent in self._states if agent not in env.agents]:
            # It has left without the turn in which `last` would have told of its end.
            self._add_reward(agent, getattr(env, "_cumulative_rewards", _EMPTY).get(agent, 0.0))
            self._finish(agent, None, None, getattr(env, "terminations", _EMPTY).get(agent))
        return bool(env.agents)

    def _add_reward(self, agent: Any, reward: Any) -> None:
        if type(reward) is not float:
            try:
                reward = float(reward.item() if hasattr(reward, "item") else reward)
            except (TypeError, ValueError, OverflowError):
                raise BadData(f"the reward of agent {agent} is not one number: {reward!r:.200}") from None
        self._pending_rewards[agent] = self._pending_rewards.get(agent, 0.0) + reward
        self._reward += reward

    def _request_action(self, agent: Any, observation: Any, info: Any) -> None:
        if self._action_masks is not None and find_mask(observation, info) is None:
            masks = self._action_masks(agent) if self._masks_by_agent else self._action_masks()
            info = {MASK_KEY: masks.get(agent, masks) if isinstance(masks, Mapping) else masks}
        if (state := self._states.get(agent)) is not None:
            self._add_step(state, STEPPED, self._pending_rewards.pop(agent, 0.0), observation, info)
            return
        state = self._states[agent] = _AgentState(self._joined, str(agent), self._codec_of(agent))
        self._agents[state.number] = agent
        self._joined += 1
        self._add_step(state, STARTED, 0.0, observation, info)
        self._agent_steps[-1].spec = state.codec.encoded

    def _finish(self, agent: Any, observation: Any, info: Any, terminated: Any) -> None:
        """An agent that never acted has no trajectory. One that just vanishes is truncated where it stood."""
        reward, self._last_info = self._pending_rewards.pop(agent, 0.0), info
        self._truncated |= not terminated
        if (state := self._states.pop(agent, None)) is not None:
            del self._agents[state.number]
            self._add_step(state, TERMINATED if terminated else TRUNCATED, reward, observation, info)

    def _add_step(self, state: _AgentState, outcome: int, reward: float, observation: Any, info: Any) -> None:
        if observation is not None or outcome < TERMINATED:
            try:
                state.observation = state.codec.pack_observation(observation, info)
            except BadData as error:
                raise BadData(f"agent {state.name}: {error}") from None
        step = AgentStep(state.number, state.name, state.codec.key, outcome, reward, state.observation)
        self._agent_steps.append(step)

    def _codec_of(self, agent: Any) -> AgentCodec:
        spaces = self.env.observation_space(agent), self.env.action_space(agent)
        key = id(spaces[0]), id(spaces[1])
        if key not in self._codecs:
            if len(self._codecs) >= _CODECS_KEPT:
                self._codecs.clear()
            # Holding the spaces keeps their ids from being reused.
            self._codecs[key] = AgentCodec(describe(*spaces)), spaces
        return self._codecs[key][0]
