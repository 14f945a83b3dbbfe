"""Both bounded scripts. The toy env raises on an action outside its float64 bounds."""

import numpy as np
import pytest
import scipy.stats
import torch
from gymnasium import spaces
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scripts import DDPG, PPO_BOUNDED, checkpoint, each, fingerprint, scalars, spy

import ddpg_bounded
from ddpg_bounded import explore, rescale
from mask_tools import InputError, ReplayBuffer
from mask_tools.reading.bounds import parse_bounds
from mask_tools.reading.forms import Bounded

BOTH = [DDPG, PPO_BOUNDED]
WEALTH = {"low": [0], "high": [np.inf], "fixed": [[0, 0], [0, 1e-9], [0, 1e6 + 0.01]]}


def test_rescale_by_hand():
    assert rescale(torch.tensor([0.25, 1, 0.5]), torch.tensor([[2, -3, 7], [6, -1, 7.0]])).tolist() == [3, -1, 7]


@settings(max_examples=300)
@given(
    low=st.floats(-1e6, 1e6),
    width=st.just(0.0) | st.floats(0, 1e6) | st.floats(-12, 6).map(lambda power: 10**power),
    unit=st.floats(0, 1, width=32),
    dtype=st.sampled_from([np.float32, np.float64]),
)
@example(low=0.0, width=0.1, unit=1.0, dtype=np.float32)  # float32 rounds 0.1 up
@example(low=0.7, width=1.0, unit=0.0, dtype=np.float32)  # and 0.7 down
@example(low=0.1, width=0.0, unit=0.5, dtype=np.float32)
def test_no_action_lies_outside_its_bounds(low, width, unit, dtype):
    high, bounds = low + width, np.array([[low], [low + width]])
    form = Bounded(spaces.Discrete(1), spaces.Box(-np.inf, np.inf, (1,), dtype), "none", None)
    [action] = form.to_env(rescale(torch.tensor([unit]), torch.tensor(bounds)).numpy(), bounds)
    nearest = dtype(low)
    candidates = [nearest, np.nextafter(nearest, dtype(np.inf))]
    assert action.dtype == dtype
    if any(low <= float(candidate) <= high for candidate in candidates):
        assert low <= float(action) <= high
    assert float(action) == pytest.approx(low + unit * width, abs=4 * float(np.spacing(dtype(abs(low) + width))))


@pytest.mark.parametrize("unit", [0.0, 0.02, 1.0])
def test_exploration_puts_no_point_mass_on_a_bound(unit):
    torch.manual_seed(0)
    explored = explore(torch.full((20_000,), unit), 0.2).numpy()
    assert explored.min() > 0 and explored.max() < 1
    assert np.abs(explored - round(unit)).mean() == pytest.approx(0.1 * (2 / np.pi) ** 0.5, abs=0.004)  # half-normal


def test_clipping_does_put_mass_on_the_bounds(tmp_path):
    DDPG.train(tmp_path, bounding="clip")
    assert scalars(tmp_path)["bounds/on_bound_share"][0] > 0.4


@each(BOTH)
@pytest.mark.parametrize("env", [WEALTH, WEALTH | {"dtype": "float64"}, {"low": [2], "high": [5]}, {}])
def test_acting_exploring_and_a_loaded_policy_stay_inside_and_finite(script, env, tmp_path):
    script.train(tmp_path, env=env, total_timesteps=200, learning_rate=0.05)
    assert all(np.isfinite(values).all() for values in scalars(tmp_path).values())
    policy = script.module.load(tmp_path, toy := script.make(**env))
    for seed in range(20):
        obs, _ = toy.reset(seed=seed)
        assert toy.allows(policy(obs, *toy.bounds))


@each(BOTH)
def test_one_pair_of_bounds_gives_one_run_wherever_it_is_offered(script, tmp_path):
    ways = [({"place": place}, "auto") for place in ("method", "obs", "info", "sides")]
    ways += [({"place": place, "key": "cap"}, f"{place}:cap") for place in ("method", "obs", "info", "attr")]
    for i, (env, source) in enumerate([*ways, ({"place": "tuple"}, "obs:1")]):
        script.train(tmp_path / str(i), env=env, bounds_source=source)
        assert fingerprint(tmp_path / str(i)) == fingerprint(tmp_path / "0")
    script.train(tmp_path / "upper", env={"place": "upper"})
    assert checkpoint(tmp_path / "upper")["source"] == "attr:action_lower_bound,action_upper_bound"


def test_scalars_broadcast_and_a_missing_side_is_the_boxs():
    box = spaces.Box(-1, 9, (2,))
    assert parse_bounds((None, 3), box).tolist() == [[-1, -1], [3, 3]]
    assert parse_bounds({"high": [1, 2], "low": 0}, box).tolist() == [[0, 0], [1, 2]]
    with pytest.raises(InputError, match=r"of shape \(2,\)"):
        parse_bounds(([0, 0, 0], 1), box)


@each(BOTH)
@pytest.mark.parametrize(
    ("env", "flags", "message"),
    [
        ({"fault": "crossed"}, {}, r"env 0, step 0: action dimension 1 has bounds \[99.0, "),
        ({"fault": "nan_bound"}, {}, r"dimension 1 has bounds \[nan"),
        ({"fault": "infinite"}, {}, r"dimension 1 has bounds \[-inf"),
        (WEALTH, {"bounds_source": "none"}, r"dimension 0 has bounds \[0.0, inf\]"),
        ({"place": "nowhere"}, {}, "no action bounds in method:action_bounds, .* --bounds-source none"),
        ({"place": "info", "fault": "missing"}, {}, "missing from info:action_bounds"),
    ],
)
def test_bad_bounds_are_named(script, env, flags, message, tmp_path):
    with pytest.raises(InputError, match=message):
        script.train(tmp_path, env=env, **flags)


@each(BOTH)
def test_bounds_that_disagree_ask_which(script, tmp_path, monkeypatch):
    monkeypatch.setattr("toy_envs.Bounded.action_upper_bound", 5.0, raising=False)
    with pytest.raises(InputError, match="disagree: choose one with --bounds-source"):
        script.train(tmp_path)


@each(BOTH)
@pytest.mark.parametrize("blind", [False, True])
def test_an_inner_and_an_edge_optimum_are_learned_but_only_by_seeing_the_bounds(script, blind, tmp_path, monkeypatch):
    if blind:
        monkeypatch.setattr(script.module, "encode_bounds", lambda bounds: torch.zeros(bounds.shape).flatten(-2))
    flags = (
        {"total_timesteps": 4000, "learning_starts": 500, "batch_size": 64}
        if script is DDPG
        else {"total_timesteps": 16_000, "num_steps": 32, "num_minibatches": 2}
    )
    args = script.module.Args(env_id="benchmark.tasks:TwoIntervals", learning_rate=0.01, run_dir=str(tmp_path), **flags)
    score = script.module.train(args)["eval_return_mean"]
    assert score < -0.25 if blind else score > -0.08


def test_ddpgs_target_action_is_valued_beside_the_next_states_bounds(tmp_path, monkeypatch):
    samples, values = spy(monkeypatch, ReplayBuffer, "sample"), spy(monkeypatch, ddpg_bounded.Agent, "q_value")
    DDPG.train(tmp_path, "Bounded", {"fixed": [[[-3, 2], [-2, 3]], [[-2, 4], [-1, 5]]]})
    targets = [arguments for arguments, value in values if not value.requires_grad]
    assert len(targets) == len(samples) > 0
    for (_, (_, _, features, next_features, *_)), arguments in zip(samples, targets):
        assert arguments[2] is next_features and not next_features.equal(features)


def test_in_ppo_a_dimension_of_zero_width_adds_nothing_to_the_ratio_or_the_entropy():
    module = PPO_BOUNDED.module
    agent = module.Agent(spaces.Discrete(1), [spaces.Box(-np.inf, np.inf, (2,), np.float64)], module.Args())
    obs = torch.zeros(1).long()
    bounds = torch.tensor([[[3.0, 1.7e9], [3.0, 1.7e9 + 1]]], dtype=torch.float64)  # narrow, but a choice
    action, unit = agent.get_action(obs, lambda prefix: bounds)
    logprob, entropy = agent.log_prob_and_entropy(obs, bounds, unit)
    dist = agent.distribution(0, obs, action[:, :0], bounds)
    second = scipy.stats.beta(dist.concentration1[0, 1].item(), dist.concentration0[0, 1].item())
    assert [logprob.item(), entropy.item()] == pytest.approx([second.logpdf(unit[0, 1]), second.entropy()], abs=1e-5)
    (logprob + entropy).backward()
    assert action[0, 0] == 3 and all(weight.grad.isfinite().all() for weight in agent.actor.parameters())
