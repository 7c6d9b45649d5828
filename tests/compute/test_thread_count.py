import time

import pytest
import torch

from asyncrl.compute.thread_count import ThreadCount


@pytest.fixture
def train(monkeypatch):
    """It returns the threads that each batch had. The further from `best`, the longer a batch takes."""
    threads, clock = [], [0.0]
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    count = ThreadCount(8)

    def train(batches, best, is_compiling=False):
        used = []
        for _ in range(batches):
            used.append(threads[-1])
            clock[0] += max(best / threads[-1], threads[-1] / best)
            count.note_batch(is_compiling=is_compiling)
        return used

    return train


@pytest.mark.parametrize("quickest", [(8, 1), (1, 4), (2, 8)])
def test_it_spends_most_batches_on_the_quickest_count_as_that_changes(quickest, train):
    for best in quickest:
        used = train(400, best)
        assert used[100:].count(best) > 0.9 * 300
        assert max(used) <= 8


def test_it_follows_at_once_when_the_compiler_starts_and_when_it_ends(train):
    train(10, best=8)
    assert train(20, best=4, is_compiling=True).count(4) > 10
    assert train(20, best=8).count(8) > 15
