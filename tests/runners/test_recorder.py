from collections import defaultdict

import numpy as np
from gymnasium.spaces import Discrete
from hypothesis import given, settings, strategies as st

from asyncrl import End
from asyncrl.envs.results import Results
from asyncrl.envs.shared_memory import STARTED, STEPPED, TERMINATED, TRUNCATED
from asyncrl.envs.spaces import describe
from asyncrl.policies.batched import PolicyOutput
from asyncrl.runners.recorder import Recorder

ENDS = {TERMINATED: End.TERMINATED, TRUNCATED: End.TRUNCATED}
EVENTS = ["step"] * 8 + ["pop"] * 3 + ["keep", "drop", "terminate", "grow"]


class Model:
    """The recorder in plain lists. Each observation is a new number, which fixes the rest of its step."""

    def __init__(self):
        self.recorder = Recorder(describe(Discrete(2), Discrete(2)).action, 2, 0, 10, None)
        self.open = [None, None]  # for each slot: its episode, and that one's newest observation
        self.held, self.env_indices, self.ends, self.popped_ends = [], [], {}, {}
        self.popped = defaultdict(int)
        self.clock = 0

    def step(self, slots, outcomes, fails=False):
        if acting := [slot for slot in slots if self.open[slot]]:
            rows = self.recorder.latest[acting]
            seen = self.recorder.inputs(rows)[0]["observation"]
            output = PolicyOutput({"action": seen + 1}, {"action": seen + 2}, seen)
            self.recorder.add_actions(rows, output, -seen, self.clock)
        version, values = self.clock, []
        outcomes = [outcome if self.open[s] else STARTED for s, outcome in zip(slots, outcomes, strict=True)]
        for slot, outcome in zip(slots, outcomes, strict=True):
            self.clock += 1
            episode, seen = self.open[slot] or (len(self.env_indices), None)
            values.append(value := seen if fails else self.clock)
            if outcome == STARTED:
                self.env_indices.append(10 + slot)
            else:
                reward = -7 if fails else value
                self.held.append((episode, seen, value, seen + 1, seen + 2, -seen, version, reward))
            self.open[slot] = episode, value
            if outcome in ENDS:
                self.end(slot, ENDS[outcome])
        slots, outcomes, values = map(np.array, (slots, outcomes, values))
        results = Results(slots, outcomes, {"observation": values}, values * 1.0, values[:, None] % 2 > 0)
        self.recorder.add(self.recorder.failed_steps(slots, -7.0) if fails else results, {"input": -values})

    def end(self, slot, end, drop=False):
        episode, self.open[slot] = self.open[slot][0], None
        self.ends[episode] = end
        self.held = [step for step in self.held if not (drop and step[0] == episode)]

    def pop(self, count):
        steps = []
        for chunks in self.recorder.pop_chunks(count):
            seen, rows = chunks.observations["observation"], chunks.step_rows
            assert len(seen) == chunks.steps + len(chunks.lengths)
            np.testing.assert_equal((chunks.inputs["input"], chunks.masks[:, 0]), (-seen, seen % 2))
            columns = chunks.episode_ids.repeat(chunks.lengths), seen[rows], seen[rows + 1]
            columns += chunks.actions["action"], chunks.samples["action"], chunks.log_probs, chunks.versions
            steps += zip(*columns, chunks.rewards, strict=True)
            for part in chunks.episodes(dict, dict):
                assert (part.start, part.env_index) == (self.popped[part.id], self.env_indices[part.id])
                assert part.id not in self.popped_ends
                self.popped[part.id] += len(part)
                if part.end:
                    self.popped_ends[part.id] = part.end
        assert steps == sorted(self.held[:count], key=lambda step: step[0])
        del self.held[:count]


@settings(max_examples=200)
@given(st.randoms(use_true_random=True))
def test_every_step_comes_out_once_and_every_episode_ends_once(random):
    model = Model()
    for event in random.choices(EVENTS, k=random.randrange(60)):
        slots = sorted(random.sample(range(len(model.open)), random.randint(1, len(model.open))))
        running = [slot for slot in slots if model.open[slot]]
        if event == "step":
            model.step(slots, random.choices([STEPPED] * 6 + [*ENDS], k=len(slots)))
        elif event == "pop":
            model.pop(random.randrange(len(model.held) + 2))
        elif event == "grow":
            model.open.append(None)
            model.recorder.grow(len(model.open))
        elif event == "terminate" and running:
            model.step(running, [TERMINATED] * len(running), fails=True)
        elif running:
            model.recorder.end(np.array(running), End.CRASHED, drop=event == "drop")
            for slot in running:
                model.end(slot, End.CRASHED, drop=event == "drop")
        assert model.recorder.steps == len(model.held)
    model.pop(len(model.held))
    assert model.popped_ends == model.ends
