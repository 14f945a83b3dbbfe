"""The buffer that stores a large observation once gives the transitions that the plain one does."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mask_tools.errors import InputError
from mask_tools.runs.replay import LinkedRing, Ring


def steps(rng, count, num_envs, values, ending=0.2):
    """Batches of transitions from envs that end episodes, skip steps and, with few `values`, repeat themselves."""
    obs = rng.integers(values, size=(num_envs, 2, 2))
    for _ in range(count):
        next_obs = rng.integers(values, size=obs.shape)
        decided = rng.random(num_envs) > ending
        yield obs[decided], next_obs[decided], rng.random(decided.sum())
        obs = next_obs


def contents(buffer):
    size = min(buffer.added, buffer.capacity)
    places = np.arange(buffer.added - size, buffer.added) % buffer.capacity
    return [column.tolist() for column in buffer.take(places)] if size else []


def reloaded(buffer, kind, capacity):
    file = io.BytesIO()
    torch.save(buffer.state_dict(), file)
    file.seek(0)
    new = kind(capacity)
    new.load_state_dict(torch.load(file, weights_only=True))
    return new


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 40), st.integers(1, 5), st.sampled_from([1, 2, 1000]))
def test_it_agrees_through_a_wrap_and_a_resume_with_another_size(seed, capacity, new_capacity, num_envs, values):
    rng = np.random.default_rng(seed)
    plain, linked = Ring(capacity), LinkedRing(capacity)
    for batch in steps(rng, 15, num_envs, values):
        plain.add(*batch)
        linked.add(*batch)
        assert contents(linked) == contents(plain)
    from_plain = reloaded(plain, LinkedRing, new_capacity)  # as from an old checkpoint
    plain, linked = reloaded(plain, Ring, new_capacity), reloaded(linked, LinkedRing, new_capacity)
    for batch in steps(rng, 15, num_envs, values):
        assert contents(linked) == contents(from_plain) == contents(plain)
        for buffer in (plain, linked, from_plain):
            buffer.add(*batch)
    assert len(linked.loose) <= new_capacity and sum(map(len, linked.waiting.values())) == len(linked.loose)


def test_only_the_newest_and_the_last_of_an_episode_are_kept_apart():
    buffer = LinkedRing(1000)
    for batch in steps(np.random.default_rng(0), 100, 4, 1000, ending=0):
        buffer.add(*batch)
    assert sorted(buffer.loose) == [396, 397, 398, 399]


def test_a_transition_in_another_order_is_refused():
    with pytest.raises(InputError, match="must begin with its observation and the next"):
        LinkedRing(5).add(np.zeros((1, 9)), np.zeros((1, 1)))
