import io
import tracemalloc

import numpy as np
import pytest

from asyncrl import Episode, FormatError
from asyncrl.episodes.buffer import EpisodesBuffer
from tests.episodes.parts import counting


def saved(*buffers):
    file = io.BytesIO()
    for buffer in buffers:
        buffer.save(file)
    return file.getvalue()


def holding(last, capacity=10, **options):
    buffer = EpisodesBuffer(capacity, seed=0, **options)
    buffer.add(counting(1, last))
    return buffer


def test_saves_follow_one_another():
    file = io.BytesIO(saved(holding(4), EpisodesBuffer(3), holding(9, priority_exponent=1)) + b"more")
    buffers = [EpisodesBuffer(5) for _ in range(3)]
    for buffer in buffers:
        buffer.load(file)
    assert ([len(buffer) for buffer in buffers], file.read()) == ([3, 0, 5], b"more")


def test_priorities_and_keys_survive_another_exponent():
    before, after = holding(30, priority_exponent=0.5), EpisodesBuffer(20, seed=0, priority_exponent=1)
    sampled = before.sample(300)
    before.update_priorities(sampled.keys, sampled.observations)
    after.load(io.BytesIO(saved(before)))
    after.add(counting(30, 31, id=1, start=29))
    batch = after.sample(300)
    assert batch.weights == pytest.approx(20 / batch.observations.clip(max=29))
    assert set(batch.keys - batch.observations) == set(sampled.keys - sampled.observations)


def test_any_cut_or_changed_byte_is_refused_and_the_buffer_stays_usable():
    data, buffer = saved(holding(4, priority_exponent=1)), EpisodesBuffer(10)
    for index in range(0, len(data), 3):
        for damaged in (data[:index], data[:index] + bytes([data[index] ^ 0x40]) + data[index + 1 :]):
            with pytest.raises(FormatError):
                buffer.load(io.BytesIO(damaged))
            assert (len(buffer), buffer.nbytes) == (0, 0)
    buffer.load(io.BytesIO(data))
    assert len(buffer) == 3


def test_foreign_and_newer_files_and_full_buffers_are_named():
    data = saved(holding(4))
    with pytest.raises(FormatError, match="not an asyncrl replay buffer"):
        EpisodesBuffer(5).load(io.BytesIO(b"PK" * 50))
    with pytest.raises(FormatError, match="format 2"):
        EpisodesBuffer(5).load(io.BytesIO(data[:16] + b"\2" + data[17:]))
    with pytest.raises(ValueError, match="only an empty buffer"):
        holding(4).load(io.BytesIO(data))


def test_only_the_filled_part_is_written_and_no_second_copy_is_made(tmp_path):
    buffer, loaded = EpisodesBuffer(1000), EpisodesBuffer(1000)
    observations = np.ones((501, 80_000), np.uint8)
    buffer.add(Episode(id=0, observations=observations, actions=np.zeros(500), rewards=np.zeros(500)))
    with (tmp_path / "buffer").open("w+b") as file:
        tracemalloc.start()
        buffer.save(file)
        file.seek(0)
        loaded.load(file)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert file.tell() < 1.01 * observations.nbytes
    assert peak - loaded.nbytes < observations.nbytes / 2
    assert loaded.sample(50).next_observations.all()
