import msgspec
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as arrays
from msgspec.structs import asdict

from asyncrl import End, FormatError
from asyncrl.episodes.chunks import Chunks, concatenate
from asyncrl.episodes.codec import decode, encode


def make_chunks(lengths, ends, observations, rewards=None):
    count, steps = len(lengths), sum(lengths)
    return Chunks(
        episode_ids=np.arange(count),
        env_indices=np.zeros(count, int),
        starts=np.zeros(count, int),
        lengths=np.array(lengths, int),
        ends=np.array([0 if end is None else end.code for end in ends], np.uint8),
        observations={"observation": observations},
        inputs={},
        masks=np.ones((steps + count, 2), bool),
        actions={"action": np.arange(steps) % 2},
        samples={"action": np.arange(steps) % 2},
        log_probs=np.full(steps, np.log(0.5), np.float32),
        versions=np.zeros(steps, int),
        rewards=np.arange(steps, dtype=float) if rewards is None else np.array(rewards, float),
    )


@st.composite
def any_chunks(draw):
    lengths = draw(st.lists(st.integers(0, 4), max_size=4))
    ends = [draw(st.sampled_from([None, *End])) for _ in lengths]
    shape = (sum(lengths) + len(lengths), *draw(arrays.array_shapes(min_dims=0, max_dims=3, max_side=3)))
    observations = draw(arrays.arrays(st.sampled_from(["u1", "i8", "f2", "f4", "f8", "?"]), shape))
    return make_chunks(lengths, ends, np.asfortranarray(observations))


@given(any_chunks())
def test_chunks_come_back_unchanged(chunks):
    decoded = decode(encode(chunks))
    np.testing.assert_equal(asdict(decoded), asdict(chunks))
    assert decoded.observations["observation"].dtype == chunks.observations["observation"].dtype


@given(any_chunks())
def test_each_chunk_has_one_more_observation_than_steps(chunks):
    doubled = concatenate([chunks, chunks])
    episodes = doubled.episodes(lambda columns: columns["observation"], lambda columns: columns["action"])
    assert [len(episode) for episode in episodes] == doubled.lengths.tolist()
    assert all(len(episode.observations) == len(episode.actions) + 1 for episode in episodes)
    acted_on = [row for episode in episodes for row in episode.observations[:-1]]
    np.testing.assert_equal(list(doubled.observations["observation"][doubled.step_rows]), acted_on)


@given(any_chunks(), st.data())
def test_a_torn_message_is_refused(chunks, data):
    message = encode(chunks)
    with pytest.raises(FormatError):
        decode(message[: data.draw(st.integers(0, len(message) - 1))])


def test_pixels_stay_bytes_and_decoding_copies_nothing():
    pixels = np.zeros((11, 84, 84), np.uint8)
    message = encode(make_chunks([10], [None], pixels))
    assert len(message) < pixels.nbytes * 1.02
    assert np.shares_memory(decode(message).observations["observation"], np.frombuffer(message, np.uint8))


def test_a_newer_format_is_named():
    with pytest.raises(FormatError, match="format 2"):
        decode(msgspec.msgpack.encode({"version": 2}))
