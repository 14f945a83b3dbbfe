"""The masked distribution, DQN's choices and targets, and actions between bounds, against values worked by hand."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from minimal.ddpg_bounded import cast_inside, explore
from minimal.dqn_mask import ReplayBuffer, epsilon_greedy, td_target
from minimal.ppo_mask import CategoricalMasked


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)


@pytest.mark.parametrize("logits", [[-5.0, 0.0], [-1e9, 0.0], [0.0, math.inf]])
def test_the_only_legal_action_is_certain_however_low_its_logit(logits):
    logits = torch.tensor(logits, requires_grad=True)
    dist = CategoricalMasked(logits, torch.tensor([1, 0]))
    assert dist.mode == 0
    assert not dist.sample((100,)).any()
    assert dist.log_prob(torch.tensor(0)) == 0
    assert dist.entropy() == 0
    (dist.log_prob(torch.tensor(0)) + dist.entropy()).backward()
    assert logits.grad.tolist() == [0, 0]


def test_an_illegal_action_has_probability_and_gradient_exactly_zero():
    logits = torch.tensor([0.0, 7.0, math.log(3)], requires_grad=True)
    dist = CategoricalMasked(logits, torch.tensor([True, False, True]))
    assert dist.probs.tolist() == [pytest.approx(0.25), 0, pytest.approx(0.75)]
    assert dist.entropy().item() == pytest.approx(math.log(4) - 0.75 * math.log(3))
    [gradient] = torch.autograd.grad(dist.log_prob(torch.tensor(0)), logits, retain_graph=True)
    assert gradient.tolist() == [pytest.approx(0.75), 0, pytest.approx(-0.75)]
    [gradient] = torch.autograd.grad(dist.entropy(), logits)
    slope = 0.25 * 0.75 * math.log(3)
    assert gradient.tolist() == [pytest.approx(slope), 0, pytest.approx(-slope)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_many_peaked_logits_give_legal_actions_and_no_nan(dtype):
    logits = (30 * torch.randn(16, 1400)).to(dtype).requires_grad_()
    mask = torch.rand(16, 1400) < 0.5
    dist = CategoricalMasked(logits, mask)
    action = dist.sample()
    assert mask[range(16), action].all()
    (dist.log_prob(action) + dist.entropy()).sum().backward()
    assert logits.grad.isfinite().all()


def test_any_batch_shape_is_kept():
    dist = CategoricalMasked(torch.zeros(2, 3, 4, 5), torch.tensor([1, 1, 0, 0, 0]).expand(2, 3, 4, 5))
    torch.testing.assert_close(dist.log_prob(dist.sample()), torch.full((2, 3, 4), -math.log(2)))
    torch.testing.assert_close(dist.entropy(), torch.full((2, 3, 4), math.log(2)))


def test_one_empty_mask_in_a_batch_is_an_error():
    with pytest.raises(ValueError, match="the mask is empty"):
        CategoricalMasked(torch.zeros(2, 2), torch.tensor([[1, 0], [0, 0]]))


@pytest.mark.parametrize("epsilon", [0, 1])
def test_each_env_acts_under_its_own_mask(epsilon):
    q_values = torch.tensor([[0.0, -1e9], [-1e9, 0.0]])
    assert epsilon_greedy(q_values, torch.tensor([[False, True], [True, False]]), epsilon).tolist() == [1, 0]


def test_exploration_is_uniform_over_the_legal_actions():
    q_values = torch.tensor([1.0, 9.0, 0.0]).expand(4000, 3)
    actions = epsilon_greedy(q_values, torch.tensor([True, False, True]).expand(4000, 3), 0.5)
    assert (actions.bincount() / 4000).tolist() == [pytest.approx(0.75, abs=0.03), 0, pytest.approx(0.25, abs=0.03)]


@pytest.mark.parametrize(
    ("chooser_q", "mask", "terminated", "reward", "expected"),
    [
        pytest.param([1.0, 100.0], [True, False], False, 0.0, 0.9, id="masked"),
        pytest.param([-7.0, 3.0], [True, False], False, 0.0, 0.9, id="masked double Q"),
        pytest.param([3.0, -7.0], [True, True], False, 0.0, 0.9, id="the chooser picks and the target values"),
        pytest.param([1.0, 100.0], [True, True], False, 0.0, 90, id="all legal"),
        pytest.param([1.0, 100.0], [False, False], True, 2.0, 2, id="ending with an empty mask"),
        pytest.param([1.0, 100.0], [True, True], True, 2.0, 2, id="ending"),
    ],
)
def test_the_td_target_counts_only_legal_next_actions(chooser_q, mask, terminated, reward, expected):
    data = SimpleNamespace(
        rewards=torch.tensor([reward]), next_masks=torch.tensor([mask]), terminations=torch.tensor([terminated])
    )
    target = td_target(data, torch.tensor([chooser_q]), torch.tensor([[1.0, 100.0]]), 0.9)
    assert target.item() == pytest.approx(expected)


def test_the_replay_buffer_samples_only_what_it_holds_and_forgets_the_oldest():
    buffer = ReplayBuffer(3, torch.device("cpu"))
    buffer.add(actions=np.array([1, 2]), rewards=np.array([10, 20]))
    assert set(buffer.sample(100).actions.tolist()) == {1, 2}
    buffer.add(actions=np.array([3, 4]), rewards=np.array([30, 40]))
    data = buffer.sample(100)
    assert set(data.actions.tolist()) == {2, 3, 4}
    assert torch.equal(data.rewards, 10 * data.actions)


def test_the_cast_to_float32_does_not_round_past_a_bound():
    low, high = np.array([0.0, 0.7]), np.array([0.1, 1.0])
    action = np.array([0.1, 0.7])
    assert action.astype(np.float32)[0] > high[0] and action.astype(np.float32)[1] < low[1]
    cast = cast_inside(action, low, high, np.float32)
    assert cast.dtype == np.float32
    assert np.all((low <= cast) & (cast <= high))
    assert cast == pytest.approx(action)


@pytest.mark.parametrize("bound", [0.0, 1.0])
def test_exploration_puts_no_mass_on_a_bound(bound):
    units = explore(np.full(10_000, bound), noise=0.2)
    assert np.all((units > 0) & (units < 1))
    assert np.abs(units - bound).mean() == pytest.approx(0.1 * math.sqrt(2 / math.pi), rel=0.05)  # a half-normal's
