import io
import re
import tracemalloc

import numpy as np
import psutil
import pytest
from hypothesis import given, strategies as st
from msgspec.structs import asdict, replace

from asyncrl import ConfigError, End, Episode
from asyncrl.episodes import codec
from asyncrl.episodes.buffer import EpisodesBuffer
from asyncrl.machine import free_bytes
from tests.conftest import python
from tests.episodes.parts import as_chunks, counting, interleaved_parts, part


def sampled_steps(buffer):
    return sorted(set(buffer.sample(2000).observations.tolist()))


def worked_example(**options):
    buffer = EpisodesBuffer(10, seed=0, **options)
    buffer.add([counting(1, 6, end=End.TERMINATED), counting(7, 11)])
    return buffer


def test_the_oldest_observations_make_room():
    buffer = worked_example()
    assert (len(buffer), sampled_steps(buffer)) == (9, [1, 2, 3, 4, 5, 7, 8, 9, 10])
    buffer.add(counting(11, 13, id=7, start=4))
    assert (len(buffer), sampled_steps(buffer)) == (9, [3, 4, 5, 7, 8, 9, 10, 11, 12])


@pytest.mark.parametrize(
    "row",
    [
        (2, 3, 5, 8.8904, 0.99**3),
        (3, 3, 6, 11.8605, 0),
        (5, 1, 6, 5, 0),
        (9, 2, 11, 18.9, 0.99**2),
        (10, 1, 11, 10, 0.99),
    ],
)
def test_three_step_returns(row):
    batch = worked_example().sample(200, n_step=3, gamma=0.99)
    index = batch.observations.tolist().index(row[0])
    columns = batch.actions, batch.steps, batch.next_observations, batch.rewards, batch.discounts
    assert [column[index] for column in columns] == pytest.approx(row)


class Model:
    """The buffer, done slowly. It relies on each observation being unique, and one more than the last."""

    def __init__(self, capacity):
        self.max_rows, self.held, self.steps, self.ends = capacity + 1, [], set(), {}

    def add(self, episode):
        first, *rest = episode.observations.tolist()
        if rest and first not in self.held:
            self.held.append(first)
        self.held += rest
        self.steps |= set(episode.actions.tolist())
        self.ends[first + len(rest)] = episode.end
        self.keep(self.max_rows)

    def keep(self, max_rows):
        self.held = self.held[-max_rows:]
        self.steps &= set(self.held)

    def run(self, first, most):
        values = [first]
        while len(values) <= most and values[-1] in self.steps:
            values.append(values[-1] + 1)
        return values

    def check(self, buffer):
        assert len(buffer) == len(self.steps)
        if self.steps:
            self.check_transitions(buffer.sample(30 * len(buffer), n_step=3, gamma=0.5))
            self.check_sequences(buffer.sample_sequences(10, 4))
        runs = {first // 1000: self.run(first, 1000) for first in self.steps if first % 1000 == 0}
        whole = {key: run for key, run in runs.items() if self.ends.get(run[-1])}
        if not whole:
            with pytest.raises(ValueError, match="no episode"):
                buffer.sample_episodes(1)
            return
        episodes = {episode.id: episode for episode in buffer.sample_episodes(15 * len(whole))}
        assert episodes.keys() == whole.keys()
        for key, run in whole.items():
            expected = part(key, 0, len(run) - 1, self.ends[run[-1]])
            np.testing.assert_equal(asdict(episodes[key]), asdict(expected))

    def check_transitions(self, batch):
        expected = set()
        for first in self.steps:
            *taken, last = self.run(first, 3)
            reward = sum(value * 0.5**index for index, value in enumerate(taken))
            discount = 0 if self.ends.get(last) == End.TERMINATED else 0.5 ** len(taken)
            expected.add((first, first, reward, last, discount, len(taken), 1))
        columns = [column.tolist() for name, column in asdict(batch).items() if name != "keys"]
        assert set(zip(*columns, strict=True)) == expected

    def check_sequences(self, batch):
        for row, observations in enumerate(batch.observations.tolist()):
            *taken, last = self.run(observations[0], 4)
            padding = 4 - len(taken)
            assert observations == taken + [last] * (padding + 1)
            assert batch.actions[row].tolist() == taken + taken[-1:] * padding
            assert batch.rewards[row].tolist() == taken + [0] * padding
            assert batch.mask[row].tolist() == [True] * len(taken) + [False] * padding
            assert batch.terminated[row] == (self.ends.get(last) == End.TERMINATED)


@given(interleaved_parts(), st.sampled_from([1, 2, 5, 12, 60]), st.sampled_from([0, 0.6]))
def test_every_sampler_agrees_with_the_model(parts, capacity, exponent):
    buffer, model = EpisodesBuffer(capacity, seed=0, priority_exponent=exponent), Model(capacity)
    for episode in parts:
        buffer.add(episode)
        model.add(episode)
        model.check(buffer)


@given(interleaved_parts(), st.sampled_from([3, 20, 100]), st.sampled_from([0, 0.6]), st.sampled_from([0, 1]))
def test_a_loaded_buffer_goes_on_with_the_newest_steps(parts, capacity, saved_exponent, exponent):
    saved, model, file = EpisodesBuffer(20, priority_exponent=saved_exponent), Model(20), io.BytesIO()
    half = len(parts) // 2
    for episode in parts[:half]:
        saved.add(episode)
        model.add(episode)
    saved.save(file)
    buffer, model.max_rows = EpisodesBuffer(capacity, seed=0, priority_exponent=exponent), capacity + 1
    buffer.load(io.BytesIO(file.getvalue()))
    model.keep(model.max_rows)
    model.check(buffer)
    for episode in parts[half:]:
        buffer.add(episode)
        model.add(episode)
    model.check(buffer)


@given(interleaved_parts(faults=[None]))
def test_a_message_may_hold_several_parts_of_one_episode(parts):
    buffer, model = EpisodesBuffer(900, seed=0), Model(900)
    buffer.add(part(99, 0, 1))  # sets the nesting
    for message in (parts[:2], parts[2:]):
        buffer.add_chunks(codec.decode(codec.encode(as_chunks(message))))
    for episode in [part(99, 0, 1), *parts]:
        model.add(episode)
    model.check(buffer)


def test_chunks_give_plain_columns_in_fresh_arrays():
    buffer = EpisodesBuffer(10)
    buffer.add_chunks(as_chunks([part(0, 0, 3)]))
    for batch in (buffer.sample(5, n_step=2), buffer.sample_sequences(5, 2)):
        assert (list(batch.observations), list(batch.actions)) == (["observation"], ["action"])
        for field in asdict(batch).values():
            for array in field.values() if isinstance(field, dict) else [field]:
                assert (array.flags.c_contiguous, array.flags.writeable, len(array)) == (True, True, 5)
                array[:] = 77
    assert buffer.sample(100).observations["observation"].max() == 2


def test_nests_and_lists_come_back_as_nests_of_arrays():
    buffer = EpisodesBuffer(10)
    by_key = {"b": ([1, 2], [[0.5], [1.5]]), "a": [True, False]}
    buffer.add(Episode(id=0, observations=by_key, actions=[{"x": 3}], rewards=[1]))
    last = {"a": [False], "b": ([2], [[1.5]])}
    buffer.add(Episode(id=0, observations=last, actions=[], rewards=[], start=1, end="terminated"))
    (episode,) = buffer.sample_episodes(1)
    np.testing.assert_equal((episode.observations, episode.actions), (by_key, {"x": [3]}))
    assert isinstance(episode.observations["b"], tuple)
    assert buffer.sample(1).discounts == 0


def test_a_reused_id_does_not_join_two_episodes():
    buffer = EpisodesBuffer(10)
    buffer.add([counting(1, 3, id=0), counting(7, 9, id=0, start=2)])
    batch = buffer.sample(200, n_step=9)
    pairs = zip(batch.observations, batch.next_observations, strict=True)
    assert set(pairs) == {(1, 3), (2, 3), (7, 9), (8, 9)}


def test_samples_are_uniform_when_most_rows_hold_no_step():
    buffer = EpisodesBuffer(99, seed=0)
    buffer.add([part(index, 0, 1) for index in range(49)])
    buffer.add(part(99, 0, 1))
    for start in (1, 2):
        buffer.add_chunks(as_chunks([part(index, start, 1) for index in range(49)]))
    counts = np.unique(buffer.sample(1000 * len(buffer)).keys, return_counts=True)[1]
    assert len(counts) == len(buffer) < 60
    assert 850 < counts.min() <= counts.max() < 1150


def test_episodes_that_never_end_leave_nothing_behind():
    buffer = EpisodesBuffer(50, priority_exponent=1)
    messages = [as_chunks([part(20 * tick + index, 0, 1) for index in range(20)]) for tick in range(100)]
    buffer.add_chunks(messages.pop())
    tracemalloc.start()
    for message in messages:
        buffer.add_chunks(message)
    grown = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert grown < 80_000


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"observations": [1, 2]}, "expected 3 rows of observation"),
        ({"actions": [1]}, "expected 2 rows of action"),
        ({"observations": np.zeros((3, 2))}, r"shape \(\), found \(2,\)"),
        ({"observations": [[1], [1, 2], [3]]}, "same shape at every step"),
        ({"observations": {"a": [1, 2, 3]}}, "expected the columns"),
        ({"observations": [1, np.nan, 3]}, "observation holds NaN"),
        ({"rewards": [1, np.inf]}, "reward holds NaN or infinity"),
        ({"actions": [0.5, 1]}, "stored as int64"),
        ({"actions": ["left", None]}, "must hold real numbers"),
    ],
)
def test_bad_data_is_named_and_changes_nothing(fields, message):
    buffer = worked_example()
    with pytest.raises(ValueError, match=message):
        buffer.add([counting(20, 22), replace(counting(30, 32), **fields)])
    np.testing.assert_equal(asdict(buffer.sample(50)), asdict(worked_example().sample(50)))


def test_bad_settings_are_named():
    with pytest.raises(ConfigError, match="capacity"):
        EpisodesBuffer(0)
    with pytest.raises(ConfigError, match="gamma"):
        worked_example().sample(1, gamma=2)
    with pytest.raises(ValueError, match="no steps"):
        EpisodesBuffer(5).sample(1)


def shares(buffer):
    return np.bincount(buffer.sample(40_000).observations, minlength=14) / 40_000


def test_priorities_set_chances_and_weights():
    buffer = worked_example(priority_exponent=0.5)
    batch = buffer.sample(500)
    buffer.update_priorities(batch.keys, -(batch.observations**2))
    values = np.array([0, 1, 2, 3, 4, 5, 0, 7, 8, 9, 10, 0, 0, 0])
    assert shares(buffer) == pytest.approx(values / values.sum(), abs=0.01)
    weighted = buffer.sample(1000, importance_exponent=0.4)
    assert weighted.weights == pytest.approx(weighted.observations**-0.4)

    buffer.add(counting(11, 13, id=7, start=4))
    values[[1, 2, 11, 12]] = 0, 0, 10, 10  # new steps get the highest so far
    buffer.update_priorities(batch.keys, np.where(batch.observations < 3, 1e9, np.nan))
    buffer.update_priorities(batch.keys, np.full(500, np.inf))
    assert shares(buffer) == pytest.approx(values / values.sum(), abs=0.01)


def test_an_update_for_an_evicted_step_misses_whatever_took_its_place():
    buffer = worked_example(priority_exponent=1)
    keys = buffer.sample(200).keys
    for start in range(0, 100, 5):
        buffer.add(part(1, start, 5))
        if start:
            buffer.update_priorities(keys, np.full(200, 50))
            assert (buffer.sample(200).weights == 1).all()


@pytest.mark.parametrize("priority", [0, 1e308])
def test_every_step_can_be_sampled_at_extreme_priorities(priority):
    buffer = worked_example(priority_exponent=1)
    buffer.update_priorities(buffer.sample(500).keys, np.full(500, priority))
    assert len(sampled_steps(buffer)) == 9


def test_a_buffer_too_big_for_memory_is_refused_in_one_line():
    buffer = EpisodesBuffer(10**13)
    with pytest.raises(ConfigError, match=r"^[^\n]* GB, and .* GB of memory is free[^\n]*$") as caught:
        buffer.add(counting(1, 3))
    assert (len(buffer), buffer.nbytes) == (0, 0)
    fitting = int(re.search(r"up to ([\d,]+)", str(caught.value))[1].replace(",", ""))
    smaller, before = EpisodesBuffer(fitting // 10), psutil.Process().memory_info().rss
    smaller.add(counting(1, 3))
    assert smaller.nbytes == pytest.approx(free_bytes() / 10, rel=0.3)
    assert psutil.Process().memory_info().rss - before < 50e6


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        ("0::/a/b", "a", ("memory.max", "memory.current", "inactive_file")),
        ("4:memory:/a", "memory", ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")),
    ],
)
def test_the_limit_of_any_enclosing_cgroup_counts(tmp_path, membership, folder, names):
    group = tmp_path / "sys/fs/cgroup" / folder
    files = {group / names[0]: "1000", group / names[1]: "700", group / "memory.stat": f"{names[2]} 50"}
    files |= {tmp_path / "proc/self/cgroup": membership, group / "b" / names[0]: "max"}
    for path, text in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text + "\n")
    assert free_bytes(tmp_path) == 350


def test_neither_torch_nor_gymnasium_is_imported():
    code = "import sys, asyncrl.episodes.buffer, asyncrl.episodes.recording; print(*sys.modules)"
    modules = set(python("-c", code).stdout.split())
    assert modules & {"numpy", "torch", "gymnasium"} == {"numpy"}
