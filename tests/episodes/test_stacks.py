import io

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from msgspec.structs import replace

from asyncrl import Episode
from asyncrl.episodes.buffer import EpisodesBuffer
from asyncrl.episodes.buffer.ring import Layout, Ring
from asyncrl.episodes.buffer.stores import Allocator, find_stack_axes
from asyncrl.episodes.schema import Schema
from tests.episodes.parts import as_chunks, interleaved_parts, part

AXES = [1, -1]
PADDINGS = ["zeros", "repeats"]
FRAMES = np.random.default_rng(0).integers(256, size=(997, 32, 32), dtype=np.uint8)


def stacks(values, axis=1, padding="zeros", sliding=True):
    """What an env that stacks four frames shows at each value, which is 1000 * episode + step."""
    episodes, steps = np.divmod(values[:, None], 1000)
    steps = steps + np.arange(-3, 1) * (1 if sliding else -7)
    frames = FRAMES[(episodes * 31 + steps.clip(0)) % len(FRAMES)]
    if padding == "zeros":
        frames[steps < 0] = 0
    return np.moveaxis(frames, 1, axis)


def stacked(episode, **style):
    return replace(episode, observations=stacks(episode.observations, **style))


def reloaded(buffer, capacity):
    file, loaded = io.BytesIO(), EpisodesBuffer(capacity, seed=0)
    buffer.save(file)
    loaded.load(io.BytesIO(file.getvalue()))
    return loaded, file.tell()


@settings(max_examples=30)
@given(interleaved_parts(), st.sampled_from([1, 7, 150]), st.sampled_from(AXES), st.sampled_from(PADDINGS))
def test_stacks_come_back_exactly(parts, capacity, axis, padding):
    buffer, plain = EpisodesBuffer(capacity, seed=0), EpisodesBuffer(capacity)
    for index, episode in enumerate([part(99, 0, 2), *parts]):
        buffer.add(stacked(episode, axis=axis, padding=padding))
        plain.add(episode)
        if index == 4:
            buffer, _ = reloaded(buffer, capacity)
        assert len(buffer) == len(plain)
        if len(buffer):
            batch = buffer.sample(20, n_step=2)
            assert np.array_equal(batch.observations, stacks(batch.actions, axis, padding))
            assert np.array_equal(batch.next_observations, stacks(batch.actions + batch.steps, axis, padding))
            assert batch.observations.flags.c_contiguous


@pytest.mark.parametrize("axis", AXES)
@pytest.mark.parametrize("padding", PADDINGS)
def test_many_envs_with_short_episodes_fill_the_whole_capacity(axis, padding):
    buffer, plain = EpisodesBuffer(1500), EpisodesBuffer(1500)
    for tick in range(8):
        parts = [part(tick // 2 * 50 + env, tick % 2 * 4, 4) for env in range(50)]
        buffer.add_chunks(as_chunks([stacked(each, axis=axis, padding=padding) for each in parts]))
        plain.add_chunks(as_chunks(parts))
    loaded, saved_bytes = reloaded(buffer, 1500)
    assert len(buffer) == len(loaded) == len(plain)
    assert saved_bytes < buffer.nbytes < 1.5 * 1500 * FRAMES[0].nbytes
    batch = loaded.sample_sequences(10, 3)
    expected = stacks(batch.actions["action"][:, 0], axis, padding)
    assert np.array_equal(batch.observations["observation"][:, 0], expected)


@pytest.mark.parametrize("shape", [(4, 84, 84), (84, 84, 4)])
def test_a_million_atari_steps_fit_in_8_gb(shape):
    still = Episode(id=0, observations=np.full((2, *shape), 9, np.uint8), actions=[0], rewards=[0])
    chunks = as_chunks([still])
    layout = Layout(Schema.of(chunks), find_stack_axes(chunks))
    # Measured dry, so that the test passes on a machine with less memory than that.
    assert 84 * 84 * 1e6 < Ring(1_000_000, layout, 0.6, Allocator(dry=True)).nbytes < 8e9


def test_data_that_stops_being_stacked_stays_exact_within_the_stated_size():
    buffer = EpisodesBuffer(600, seed=0)
    buffer.add(stacked(part(0, 0, 5)))
    stated = buffer.nbytes
    for start in range(0, 900, 100):
        buffer.add(stacked(part(1, start, 100), sliding=False))
    assert buffer.nbytes == stated
    for each in (buffer, reloaded(buffer, 600)[0], reloaded(buffer, 150)[0]):
        batch = each.sample(300)
        assert each.capacity / 4 <= len(each) < each.capacity
        assert batch.actions.min() >= 1900 - len(each)
        assert np.array_equal(batch.observations, stacks(batch.actions, sliding=False))
        assert np.array_equal(batch.next_observations, stacks(batch.actions + 1, sliding=False))


def test_a_black_colour_screen_is_not_taken_for_a_stack():
    pictures = np.random.default_rng(0).integers(256, size=(401, 32, 32, 3), dtype=np.uint8)
    pictures[:6] = 0
    buffer = EpisodesBuffer(300)
    buffer.add(replace(part(0, 0, 5), observations=pictures[:6]))
    buffer.add(replace(part(0, 5, 395), observations=pictures[5:]))
    batch = buffer.sample(100)
    assert len(buffer) == 300
    assert np.array_equal(batch.observations, pictures[batch.actions])
