"""A PettingZoo env, Parallel or AEC, joined to its row of the board and its mailbox."""

from collections.abc import Coroutine, Mapping
from dataclasses import dataclass
from inspect import isawaitable
from time import monotonic
from typing import Any

from asyncrl.config.imports import signature_of
from asyncrl.envs.adapters.gym import NOTHING_TO_DO, FinalInfos, GymAdapter, unpack_reset, unpack_step
from asyncrl.envs.adapters.wrappers import mask_method
from asyncrl.envs.agent_steps import AgentBuffers, AgentCodec, AgentStep
from asyncrl.envs.async_env import is_async_env, run_at_once
from asyncrl.envs.hosts.messages import Create
from asyncrl.envs.shared_memory import (
    IN_RESET,
    IN_STEP,
    STARTED,
    STEP,
    STEPPED,
    TERMINATED,
    TRUNCATED,
    SharedMemory,
)
from asyncrl.envs.spaces import MASK_KEY, NO_SPACE, EnvSpec, describe
from asyncrl.envs.validation import BadData, find_mask, flag

_KINDS_KEPT = 256


def is_multi_agent(env: Any) -> bool:
    """PettingZoo's spaces are methods, where gymnasium's are values."""
    return callable(getattr(env, "observation_space", None))


def takes_turns(env: Any) -> bool:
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
class _Life:
    number: int
    name: str
    kind: AgentCodec
    observation: bytes = b""


class PettingZooAdapter(GymAdapter):
    """One step takes the actions of all who are to move, and gives a turn to all who are next or are done.

    A reward is held until its agent's next turn, so that it goes to that agent's last action.
    """

    def __init__(
        self, env: Any, spec: EnvSpec, memory: SharedMemory, request: Create, final_infos: FinalInfos
    ) -> None:
        super().__init__(env, spec, memory, request, final_infos)
        self._mailboxes = AgentBuffers(self._buffers)
        self._play = self._play_in_turn if takes_turns(env) else self._play_together
        self._awaits, self._action_masks = is_async_env(env), mask_method(env)
        self._masks_by_agent = bool(self._action_masks and signature_of(self._action_masks).parameters)
        self._kinds: dict[tuple[int, int], tuple[AgentCodec, Any]] = {}
        self._lives: dict[Any, _Life] = {}
        self._agents: dict[int, Any] = {}
        self._owed: dict[Any, float] = {}
        self._turns: list[AgentStep] = []
        self._joined, self._reward, self._truncated = 0, 0.0, False
        self._last_info: Any = None

    def call(self) -> Any:
        command = self._commands[self._row]
        if not command:
            return NOTHING_TO_DO
        self._commands[self._row] = 0
        self._stepping, self._turns, self._truncated = command == STEP, [], False
        self._begin(IN_STEP if self._stepping else IN_RESET)
        if not self._stepping:
            self._lives, self._agents, self._owed, self._joined, self._reward = {}, {}, {}, 0, 0.0
            self._steps = 0
        play: Coroutine[Any, Any, bool] = self._play(self._actions() if self._stepping else None)
        return play if self._awaits else run_at_once(play)

    def record(self, result: Any) -> None:
        """`result` is whether any agent is left."""
        row = self._row
        if not self._stepping and not result:
            raise BadData("reset() left no agent to act")
        if self._stepping and self._reaches_limit() and result:
            self._truncate_all()
            result = False
        self._mailboxes.write(row, self._turns)
        if not self._stepping:
            self._rewards[row], self._outcomes[row] = 0.0, STARTED
            return
        self._step_s[self._index] = monotonic() - self._since[self._index]
        if not result:
            self._note_final_info(row, self._last_info)
        self._rewards[row], self._reward = self._reward, 0.0
        self._outcomes[row] = STEPPED if result else TRUNCATED if self._truncated else TERMINATED

    def _truncate_all(self) -> None:
        """In place of the turns to act that this step has given."""
        for turn in self._turns:
            if turn.outcome == STEPPED:
                turn.outcome = TRUNCATED
            if turn.outcome == STARTED or turn.life in self._agents:
                del self._lives[self._agents.pop(turn.life)]
        self._turns = [turn for turn in self._turns if turn.outcome != STARTED]
        for agent in list(self._lives):
            self._finish(agent, None, None, False)
        self._truncated = True

    def _actions(self) -> dict[Any, Any]:
        actions = {}
        for move in self._mailboxes.moves(self._row):
            agent = self._agents[move.life]
            actions[agent] = self._lives[agent].kind.unpack_action(move.action)
        return actions

    async def _play_together(self, actions: dict[Any, Any] | None) -> bool:
        env = self.env
        result = env.reset(seed=self._seed()) if actions is None else env.step(actions)
        result = await result if self._awaits else result
        rewards = terminations = truncations = _NOBODY
        if actions is None:
            observations, infos = unpack_reset(result)
        else:
            observations, rewards, terminations, truncations, infos = unpack_step(result)
        for table in (observations, rewards, terminations, truncations, infos):
            if type(table) is not dict and not isinstance(table, Mapping):
                raise BadData(f"a parallel env must give dicts by agent, not {result!r:.200}")
        for agent, reward in rewards.items():
            self._pay(agent, reward)
        present, anyone = dict.fromkeys(env.agents), False
        for agent in self._lives | present:
            terminated = flag(terminations.get(agent, False), "terminated")
            if terminated or flag(truncations.get(agent, False), "truncated") or agent not in present:
                self._finish(agent, observations.get(agent), infos.get(agent), terminated)
                continue
            anyone = True
            if agent in observations:
                self._prompt(agent, observations[agent], infos.get(agent))
        if len(self._owed) > len(present):  # some joined and left within the step
            self._owed = {agent: amount for agent, amount in self._owed.items() if agent in present}
        return anyone

    async def _play_in_turn(self, actions: dict[Any, Any] | None) -> bool:
        env, finished = self.env, set()
        result = env.reset(seed=self._seed()) if actions is None else env.step(actions[env.agent_selection])
        if self._awaits:
            await result
        while env.agents:
            agent, last = env.agent_selection, env.last()
            observation, reward, terminated, truncated, info = await last if isawaitable(last) else last
            self._pay(agent, reward)
            if not (flag(terminated, "terminated") or flag(truncated, "truncated")):
                self._prompt(agent, observation, info)
                break
            if agent in finished:
                raise BadData(f"agent {agent} is done, and step(None) did not remove it from env.agents")
            finished.add(agent)
            self._finish(agent, observation, info, terminated)
            self._begin(IN_STEP)
            result = env.step(None)
            if self._awaits:
                await result
        for agent in [agent for agent in self._lives if agent not in env.agents]:
            # It has left without the turn in which `last` would have told of its end.
            self._pay(agent, getattr(env, "_cumulative_rewards", _NOBODY).get(agent, 0.0))
            self._finish(agent, None, None, getattr(env, "terminations", _NOBODY).get(agent))
        return bool(env.agents)

    def _pay(self, agent: Any, reward: Any) -> None:
        try:
            amount = (
                reward
                if type(reward) is float
                else float(reward.item() if hasattr(reward, "item") else reward)
            )
        except (TypeError, ValueError, OverflowError):
            raise BadData(f"the reward of agent {agent} is not one number: {reward!r:.200}") from None
        self._owed[agent] = self._owed.get(agent, 0.0) + amount
        self._reward += amount

    def _prompt(self, agent: Any, observation: Any, info: Any) -> None:
        if self._action_masks is not None and find_mask(observation, info) is None:
            masks = self._action_masks(agent) if self._masks_by_agent else self._action_masks()
            info = {MASK_KEY: masks.get(agent, masks) if isinstance(masks, Mapping) else masks}
        if (life := self._lives.get(agent)) is not None:
            self._add_turn(life, STEPPED, self._owed.pop(agent, 0.0), observation, info)
            return
        life = self._lives[agent] = _Life(self._joined, str(agent), self._kind_of(agent))
        self._agents[life.number], self._joined = agent, self._joined + 1
        self._add_turn(life, STARTED, 0.0, observation, info)
        self._turns[-1].spec = life.kind.encoded

    def _finish(self, agent: Any, observation: Any, info: Any, terminated: Any) -> None:
        """An agent that never acted has no trajectory. One that just vanishes is truncated where it stood."""
        reward, self._last_info = self._owed.pop(agent, 0.0), info
        self._truncated |= not terminated
        if (life := self._lives.pop(agent, None)) is not None:
            del self._agents[life.number]
            self._add_turn(life, TERMINATED if terminated else TRUNCATED, reward, observation, info)

    def _add_turn(self, life: _Life, outcome: int, reward: float, observation: Any, info: Any) -> None:
        if observation is not None or outcome < TERMINATED:
            try:
                life.observation = life.kind.pack_observation(observation, info)
            except BadData as error:
                raise BadData(f"agent {life.name}: {error}") from None
        self._turns.append(
            AgentStep(life.number, life.name, life.kind.key, outcome, reward, life.observation)
        )

    def _kind_of(self, agent: Any) -> AgentCodec:
        spaces = self.env.observation_space(agent), self.env.action_space(agent)
        key = id(spaces[0]), id(spaces[1])
        if key not in self._kinds:
            if len(self._kinds) >= _KINDS_KEPT:
                self._kinds.clear()
            self._kinds[key] = (
                AgentCodec(describe(*spaces)),
                spaces,
            )  # holding the spaces keeps their ids taken
        return self._kinds[key][0]


_NOBODY: Mapping[Any, Any] = {}
