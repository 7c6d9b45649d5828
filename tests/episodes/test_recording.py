import struct
import tempfile
from contextlib import closing
from itertools import groupby
from pathlib import Path
from zlib import crc32

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from msgspec.structs import asdict, replace

from asyncrl import ConfigError, End, Episode, FormatError
from asyncrl.envs.spaces import describe
from asyncrl.episodes.codec import encode
from asyncrl.episodes.recording import RecordingWriter, read_episodes, write_episodes
from tests.episodes.parts import as_chunks, counting, interleaved_parts, part

PATH = Path("demos/a.episodes")


def whole(episode_id):
    return part(episode_id, 0, 3, End.TERMINATED)


def ids(**options):
    return [episode.id for episode in read_episodes(PATH, **options)]


def two_frames():
    """A recording's bytes, and where its second frame begins."""
    write_episodes(PATH, whole(0))
    second = PATH.stat().st_size
    write_episodes(PATH, [whole(1)])
    return PATH.read_bytes(), second


@given(interleaved_parts(faults=[None, None, "dead"]))
def test_interleaved_parts_come_back_whole_with_open_ones_last(parts):
    with tempfile.NamedTemporaryFile(dir=".") as file:
        with closing(RecordingWriter(file.name, "observation", "action")) as writer:
            for start in range(0, len(parts), 3):
                writer.write(encode(as_chunks(parts[start : start + 3])))
        episodes = list(read_episodes(file.name))
    lasts = {each.id: each for each in parts if each.start + len(each)}
    expected = {key: asdict(part(key, 0, last.start + len(last), last.end)) for key, last in lasts.items()}
    np.testing.assert_equal({episode.id: asdict(episode) for episode in episodes}, expected)
    ended = [each.id for each in parts if each.end and each.id in lasts]
    assert [episode.id for episode in episodes[: len(ended)]] == ended
    assert len(episodes) == len(expected)
    assert all(array.flags.writeable for e in episodes for array in (e.observations, e.actions, e.rewards))


def test_users_episodes_are_nested_and_named_like_an_envs():
    observations = {"b": ([1, 2], [[0.5], [1.5]]), "a": [0, 1]}
    write_episodes(PATH, [Episode(id=5, observations=observations, actions=[1], rewards=[2])])
    leaves = spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 2, (1,))])
    spec = describe(spaces.Dict(b=leaves, a=spaces.Discrete(2)), spaces.Discrete(2))
    RecordingWriter(PATH, spec.observation.nesting, spec.action.nesting).close()
    (episode,) = read_episodes(PATH)
    np.testing.assert_equal(episode.observations, observations)
    assert (type(episode.observations["b"]), episode.rewards.dtype) == (tuple, np.float64)


def test_ids_may_repeat_between_runs():
    write_episodes(PATH, [counting(1, 3, id=0), counting(1, 3, id=0), counting(7, 9, id=0, start=2)])
    assert [e.observations.tolist() for e in read_episodes(PATH)] == [[1, 2, 3], [1, 2, 3], [7, 8, 9]]


def test_an_endless_episode_comes_in_parts():
    write_episodes(PATH, [*(part(0, start, 50) for start in range(0, 900, 50)), part(0, 900, 0, End.CRASHED)])
    parts = list(read_episodes(PATH, part_bytes=5000))
    assert [end for end, _ in groupby(each.end for each in parts)] == [None, End.CRASHED]
    assert all(each.observations[0] == each.start and len(each) <= 200 for each in parts)
    assert np.concatenate([each.actions for each in parts]).tolist() == list(range(900))


def test_bad_episodes_make_no_file():
    for episodes, message in ([replace(whole(0), actions=[1])], "3 rows of action"), ([], "at least one"):
        with pytest.raises(ValueError, match=message):
            write_episodes(PATH, episodes)
    assert not PATH.exists()


@pytest.mark.parametrize("path", ["missing", "missing/file", "."])
def test_a_path_that_is_no_file_is_a_config_error(path):
    with pytest.raises(ConfigError, match="cannot use the recording"):
        read_episodes(path)


@pytest.mark.parametrize("kept", [1, 12, 16, 100])
def test_a_torn_end_is_reported_last_and_cut_off_by_the_next_writer(kept):
    data, second = two_frames()
    PATH.write_bytes(data[: second + kept])
    episodes = read_episodes(PATH)
    assert next(episodes).id == 0
    with pytest.raises(FormatError, match=r"torn end.*allow_torn"):
        next(episodes)
    assert ids(allow_torn=True) == [0]
    write_episodes(PATH, whole(2))
    assert ids() == [0, 2]


@pytest.mark.parametrize("kept", [0, 10, 40])
def test_a_torn_header_is_no_recording_but_can_be_written_to(kept):
    data, _ = two_frames()
    PATH.write_bytes(data[:kept])
    with pytest.raises(FormatError, match="torn" if kept > 16 else "not an asyncrl recording"):
        ids(allow_torn=True)
    write_episodes(PATH, whole(2))
    assert ids() == [2]


def test_a_changed_byte_is_never_taken_for_a_torn_end():
    data, second = two_frames()
    for index in [*range(50), *range(second - 2, second + 18), len(data) - 1]:
        damaged = data[:index] + bytes([data[index] ^ 0x40]) + data[index + 1 :]
        PATH.write_bytes(damaged)
        reason = "not an asyncrl recording" if index < 16 else "upgrade" if index < 20 else "damaged"
        with pytest.raises(FormatError, match=reason):
            ids(allow_torn=True)
        with pytest.raises(FormatError, match=f"{reason}.*left as it is"):
            write_episodes(PATH, whole(2))
        assert PATH.read_bytes() == damaged


def test_a_huge_length_allocates_only_what_is_there():
    data, _ = two_frames()
    head = struct.pack("<QI", 2**60, 0)
    PATH.write_bytes(data + head + struct.pack("<I", crc32(head)) + b"short")
    assert ids(allow_torn=True) == [0, 1]


def test_another_nesting_or_a_second_writer_is_refused():
    data, _ = two_frames()
    with pytest.raises(ConfigError, match=r"it holds observation and action.*left as it is"):
        RecordingWriter(PATH, {"a": "observation['a']"}, "action")
    with (
        closing(RecordingWriter(PATH, "observation", "action")),
        pytest.raises(ConfigError, match="another writer"),
    ):
        write_episodes(PATH, whole(2))
    assert PATH.read_bytes() == data
