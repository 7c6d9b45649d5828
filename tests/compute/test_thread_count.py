import time

import pytest
import torch

from asyncrl.compute.thread_count import ThreadCount


@pytest.mark.parametrize("quickest", [(8, 1), (1, 4), (2, 8)])
def test_it_spends_most_batches_on_the_quickest_count_as_that_changes(quickest, monkeypatch):
    threads, clock = [], [0.0]
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads[-1])
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    count = ThreadCount(8)
    for best in quickest:
        used = []
        for _ in range(400):
            used.append(threads[-1])
            clock[0] += max(best / threads[-1], threads[-1] / best)
            count.note_batch()
        assert used[100:].count(best) > 0.9 * 300
    assert max(threads) == 8
