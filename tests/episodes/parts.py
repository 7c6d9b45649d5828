"""Episodes whose observations spell out where they come from."""

import numpy as np
from hypothesis import strategies as st

from asyncrl import End, Episode
from asyncrl.episodes.chunks import concatenate
from asyncrl.episodes.schema import to_chunks


def counting(first, last, **fields):
    """The observations first..last, with action = reward = observation."""
    values = np.arange(first, last + 1)
    fields.setdefault("id", first)
    return Episode(observations=values, actions=values[:-1], rewards=values[:-1] * 1.0, **fields)


def part(episode_id, start, steps, end=None):
    first = 1000 * episode_id + start
    return counting(first, first + steps, id=episode_id, start=start, end=end, env_index=episode_id % 3)


def as_chunks(episodes):
    return concatenate([to_chunks(episode)[0] for episode in episodes])


@st.composite
def interleaved_parts(draw, faults=(None, None, None, None, "lost", "dead")):
    """Parts from three envs. A lost part never arrives, and a dead runner's episode gets no end."""
    events = st.tuples(
        st.integers(0, 2),
        st.sampled_from([0, 1, 1, 2, 3, 5, 40]),
        st.sampled_from([None] * 6 + [End.TERMINATED, *End]),
        st.sampled_from(faults),
    )
    ids, steps_so_far, parts = [0, 1, 2], [0, 0, 0], []
    for env, steps, end, fault in draw(st.lists(events, min_size=4, max_size=20)):
        if fault != "lost":
            parts.append(part(ids[env], steps_so_far[env], steps, end))
        steps_so_far[env] += steps
        if end or fault == "dead":
            ids[env], steps_so_far[env] = ids[env] + 3, 0
    return parts
