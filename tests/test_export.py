"""An exported file gives the policy's actions on the env's own states, in a process that has nothing of ours."""

import pickle
import resource
import subprocess
import sys
from contextlib import contextmanager
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch
import toy_envs
from gymnasium import spaces
from scipy import stats
from scripts import (
    DDPG,
    DQN,
    EVERY_SCRIPT,
    LSTM,
    PER_ACTION,
    PPO_BOUNDED,
    PPO_FULL,
    PPO_MASK,
    ROOT,
    SELFPLAY,
    TEAM,
    Script,
    as_script,
    checkpoint,
    each,
)
from torch.distributions import Beta, Categorical, Normal
from torch.onnx._internal.exporter._registration import ONNXRegistry

from mask_tools import InputError, LinearConstraints, export, make_env, read_checkpoint
from mask_tools.exporting import examples, files, inputs
from mask_tools.exporting.noise import Noise

USER = """
import pickle
import sys

sys.modules.update(dict.fromkeys(["mask_tools", "ppo_mask", "envs", "gymnasium"]))  # importing any of them now fails
if sys.argv[1].endswith(".onnx"):
    sys.modules["torch"] = sys.modules["onnx"] = None
    import onnxruntime
    session = onnxruntime.InferenceSession(sys.argv[1])
    run = lambda inputs: session.run(None, inputs)
else:
    import torch
    module = torch.export.load(sys.argv[1]).module()
    run = lambda inputs: [module(*map(torch.from_numpy, inputs.values())).numpy()]
while sys.stdin.buffer.peek():
    pickle.dump(run(pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    sys.stdout.flush()
"""


@contextmanager
def in_a_users_process(path):
    """Gives a function from the inputs of one state, by name, to its outputs."""
    with subprocess.Popen(
        [sys.executable, "-I", "-c", USER, path], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as user:

        def run(**given):
            pickle.dump({name: np.asarray(x)[None] for name, x in given.items()}, user.stdin)
            user.stdin.flush()
            return [output[0] for output in pickle.load(user.stdout)]

        yield run


onnx_operators = cache(ONNXRegistry.from_torchlib)  # which torch would list anew for each file


@pytest.fixture(autouse=True)
def quicker(monkeypatch):
    monkeypatch.setattr(examples, "MOST_STATES", 100)
    monkeypatch.setattr(ONNXRegistry, "from_torchlib", staticmethod(onnx_operators))


def exported(run_dir, suffix=".pt2", **flags):
    """Exports the run, and gives a function from inputs by name to a list of outputs."""
    out = run_dir / f"policy{suffix}"
    export.main(export.Args(run_dir, out, **flags))
    return (files.onnx_runner if suffix == ".onnx" else files.pt2_runner)(out.read_bytes())


def visited(env, count):
    rng = np.random.default_rng(0)
    obs, _ = env.reset(seed=0)
    for _ in range(count):
        mask = np.array(env.unwrapped.action_masks(), bool)
        yield obs, mask
        parts = np.split(mask * rng.random(len(mask)), np.cumsum(getattr(env.action_space, "nvec", [0]))[:-1])
        obs, _, terminated, truncated, _ = env.step(np.squeeze([part.argmax() for part in parts])[()])
        if terminated or truncated:
            obs, _ = env.reset()


def part_by_part(run, env, given):
    """The loop of docs/runs.md."""
    action, count = np.zeros(len(env.action_space.nvec), np.int64), 0
    starts = np.cumsum([0, *env.action_space.nvec]).tolist()
    while count < len(action):
        answer = env.conditional_action_mask(action[:count])
        end = starts[count] + len(answer)
        mask = np.pad(answer, (starts[count], starts[-1] - end))
        [action] = run(obs=given["obs"], prefix=action, prefix_count=count, mask=mask, noise=given["noise"])
        count = starts.index(end)
    return action


def order(run, env, given):
    """The loop of docs/runs.md for discrete and Box parts."""
    action, parts = np.zeros(4), ()
    limits = {"mask": env.conditional_action_mask(parts), "low": np.zeros(3), "high": np.zeros(3)}
    for k in range(4):
        if k > 0:
            limits["low"][k - 1], limits["high"][k - 1] = env.conditional_action_mask(parts)
        [action] = run(obs=given["obs"], prefix=action, prefix_count=k, **limits, noise=given["noise"])
        parts += (np.float32([action[k]]) if k else int(action[0]),)
    return parts


SEARCH = {"num_steps": 4, "simulations": 4, "batch_size": 32, "channels": 4, "learning_rate": 0.01}
ALPHAZERO = Script("extras.alphazero_mask", "envs:TicTacToe-v0", SEARCH)
# The env of each script, and the shape of the noise that it then takes.
EPISODES = {
    PPO_MASK.name: ("envs:Harvest-v0", {"max_steps": 8}, [3 * 36]),
    PPO_FULL.name: ("envs:Harvest-v0", {"max_steps": 8}, [36 + 4 + 4]),
    DQN.name: ("Masked", {}, None),
    DDPG.name: ("Bounded", {}, None),
    SELFPLAY.name: ("classic/tictactoe-v3", {}, [9]),
    ALPHAZERO.name: ("envs:TicTacToe-v0", {}, None),
    LSTM.name: ("Masked", {"nvec": [3, 5], "start": 2}, [2 * 5]),
    PPO_BOUNDED.name: ("envs:Restock-v0", {}, [3 + 3 * 26]),
    TEAM.name: ("envs:Crates-v0", {}, [3, 4]),
    PER_ACTION.name: ("item_envs:Padded", {}, None),
}


def flat(action):
    return np.hstack(action) if isinstance(action, tuple) else action


def turns(env, seed):
    """One episode. For each step: the observation as `load` takes it, and its inputs. The caller appends the action."""
    actions = []
    if hasattr(env, "agent_iter"):
        env.reset(seed=seed)
        while not any(env.terminations.values()):
            obs = env.observe(env.agent_selection)
            yield obs, {"observation": obs["observation"], "mask": obs["action_mask"].astype(bool)}, actions
            env.step(actions[-1])
        return
    (obs, _), ends = env.reset(seed=seed), []
    while not any(ends):
        if hasattr(env, "action_bounds"):
            yield obs, dict(zip(["obs", "low", "high"], [obs, *env.action_bounds()])), actions
        elif isinstance(env.action_space, spaces.Tuple):
            yield obs, {"obs": obs}, actions
        else:
            yield obs, {"obs": obs, "mask": np.array(env.action_masks(), bool)}, actions
        obs, _, *ends, _ = env.step(actions[-1])


@each([*EVERY_SCRIPT, ALPHAZERO])
def test_onnxruntime_alone_plays_whole_episodes_with_the_actions_of_load(script, tmp_path):
    name, kwargs, noise_shape = EPISODES[script.name]
    flags = {"env_id": name, "env_kwargs": "{}"} if "/" in name else script.env_flags(name, **kwargs)
    script.train(tmp_path, eval_episodes=0, **flags)
    change_checkpoint(tmp_path, greedy=noise_shape is None, needs_seat=script is ALPHAZERO)
    export.main(export.Args(tmp_path, tmp_path / "policy.onnx"))
    if script in (DQN, LSTM, ALPHAZERO):  # the other scripts' have tests below
        export.main(export.Args(tmp_path, tmp_path / "policy.pt2"))  # which is written only if it plays like `load`

    env, policy = make_env(flags["env_id"], kwargs).unwrapped, script.module.load(tmp_path)
    rng = np.random.default_rng(0)
    with in_a_users_process(tmp_path / "policy.onnx") as run:
        for seed in range(2):
            policy.reset()
            memory = {"memory": np.zeros((2, policy.args.lstm_size), np.float32)} if script is LSTM else {}
            for obs, given, actions in turns(env, seed):
                legal = [given[name] for name in ("mask", "low", "high") if name in given]
                noise = rng.random(noise_shape or 0, np.float32)
                seat = {"seat": len(actions) % 2} if script is ALPHAZERO else {}
                given |= seat | memory | ({"noise": noise} if noise_shape else {})
                if loop := {PPO_FULL.name: part_by_part, PPO_BOUNDED.name: order}.get(script.name):
                    action, legal = loop(run, env, given), [env.conditional_action_mask]
                else:
                    action, *state = run(**given)
                    memory = dict(zip(memory, state))
                drawn = torch.from_numpy(noise[given["mask"].any(-1)] if script is TEAM else noise[None])
                with Noise(drawn):
                    expected = policy(obs, *legal, **seat)
                assert flat(action) == pytest.approx(flat(expected), rel=1e-4)
                actions.append(action if script is PPO_BOUNDED else expected)


@pytest.mark.parametrize(
    ("script", "suffix", "env_id", "flags"),
    [
        (PPO_MASK, ".pt2", "envs:Packing-v0", {}),
        (PPO_MASK, ".onnx", "envs:Harvest-v0", {"sparse_obs": True}),
        (PER_ACTION, ".onnx", "item_envs:Tolls", {"hidden_sizes": (8, 8)}),
        (PER_ACTION, ".pt2", "item_envs:Network", {"hidden_sizes": (8, 8)}),
        (PER_ACTION, ".onnx", "item_envs:Line", {"hidden_sizes": (8, 8), "attention": True}),
    ],
    ids=lambda value: getattr(value, "name", value if isinstance(value, str) else ""),
)
def test_a_file_plays_like_the_policy(script, suffix, env_id, flags, tmp_path):
    script.train(tmp_path, env_id=env_id, total_timesteps=200, eval_episodes=0, **flags)
    run = exported(tmp_path, suffix)

    policy = script.module.load(tmp_path)  # with no env
    expected, each_state = [], []
    for obs, mask in visited(make_env(env_id, {}), 200):
        expected.append(policy(obs, mask))
        each_state.append(inputs.named_inputs(policy.observations, obs) | {"mask": mask})
    states = examples.batched(each_state)
    states["mask"][-1] = False
    *actions, of_the_empty_mask = run(states)[0]
    assert np.array_equal(actions, expected[:-1])
    assert (of_the_empty_mask == -1).all()
    if env_id == "envs:Packing-v0":
        with in_a_users_process(tmp_path / "policy.pt2") as run:
            assert [run(**state)[0] for state in each_state[:20]] == expected[:20]


def test_a_conditional_file_keeps_the_prefix_and_draws_the_next_part_under_the_mask(tmp_path):
    PPO_FULL.train(tmp_path, env={"nvec": [3, 2, 2], "start": 5}, eval_episodes=0, eval_sample=True)
    rows = [  # prefix, prefix_count, mask, action
        ([0, 0, 0], 0, [0, 0, 1, 0, 0, 0, 0], [7, 5, 5]),  # a later part with no mask gets its first value
        ([6, 0, 0], 1, [1, 0, 0, 0, 1, 0, 1], [6, 6, 6]),
        ([7, 6, 0], 2, [0, 0, 0, 0, 0, 0, 0], [7, 6, 4]),  # a dead end
    ]
    prefix, count, mask, expected = map(np.array, zip(*rows))
    given = {"obs": np.zeros((3, 3), np.float32), "prefix": prefix, "prefix_count": count, "mask": mask.astype(bool)}
    assert np.array_equal(exported(tmp_path, greedy=True)(given)[0], expected)


def test_a_board_takes_all_units_of_which_none_need_have_a_choice(tmp_path):
    TEAM.train(tmp_path, env_id="team_envs:Board", eval_episodes=0)
    env, policy = make_env("team_envs:Board", {}), TEAM.module.load(tmp_path)
    run = exported(tmp_path, greedy=True)
    obs, _ = env.reset(seed=0)
    mask = np.reshape(env.action_masks(), policy.form.actions.shape).astype(bool)
    assert np.array_equal(run({"obs": obs[None], "mask": mask[None]})[0][0], policy(obs, mask, deterministic=True))
    assert not run({"obs": obs[None], "mask": np.zeros_like(mask)[None]})[0].any()


@pytest.mark.parametrize(
    ("distribution", "cdf"),
    [
        (Beta(torch.tensor(1.0), torch.tensor(1.0)), stats.beta(1, 1).cdf),
        (Beta(torch.tensor(0.5), torch.tensor(3.0)), stats.beta(0.5, 3).cdf),
        (Beta(torch.tensor(2900.0), torch.tensor(40.0)), stats.beta(2900, 40).cdf),
        (Normal(torch.tensor(2.0), torch.tensor(3.0)), stats.norm(2, 3).cdf),
    ],
)
def test_draws_that_are_made_of_the_noise_have_their_distribution(distribution, cdf):
    noise = torch.from_numpy(np.random.default_rng(0).random((20_000, 26), np.float32))
    with Noise(noise):
        draws = [distribution.sample((len(noise),))]
    with Noise(noise):
        draws.append(distribution.sample((len(noise),)))
    assert torch.equal(*draws)
    assert stats.kstest(draws[0], cdf).statistic < 0.012  # which chance exceeds 1% of the time


def test_torchs_own_categorical_is_drawn_from_the_noise_too():
    noise = torch.from_numpy(np.random.default_rng(0).random((20_000, 3), np.float32))
    with Noise(noise) as mode:
        draws = Categorical(torch.tensor([0.25, 0, 0.75]).expand(len(noise), 3)).sample()
    assert mode.used == 3
    assert np.bincount(draws) / len(noise) == pytest.approx([0.25, 0, 0.75], abs=0.01)


def test_entries_of_every_kind_and_an_observation_of_nan(tmp_path):
    PPO_MASK.train(tmp_path, env_id="item_envs:Mixed", eval_episodes=0)
    given = {"clock": np.array([[1e9], [np.nan]]), "colours": np.ones((2, 5), np.int64), "day": np.array([3, 3])}
    given |= {"sizes": np.ones((2, 5, 2), np.float32), "mask": np.eye(5, dtype=bool)[[4, 0]]}
    assert exported(tmp_path, ".onnx")(given)[0].tolist() == [14, 9]  # its actions start at 10


def test_a_dicts_keys_may_be_the_names_of_operators_and_of_other_inputs(tmp_path, monkeypatch):
    keys = ["action", "cat", "index", "linear", "seat", "view"]
    monkeypatch.setitem(toy_envs.OBSERVATION_SPACES, "keys", spaces.Dict({key: spaces.Discrete(3) for key in keys}))
    PPO_MASK.train(tmp_path, env={"obs": "keys"}, eval_episodes=0)
    given = {key.replace("action", "obs_action"): np.array([2]) for key in keys} | {"mask": np.ones((1, 6), bool)}
    assert exported(tmp_path, ".onnx")(given)[0] == PPO_MASK.module.load(tmp_path)(dict.fromkeys(keys, 2), [1] * 6)


def change_checkpoint(run_dir, weights=None, **keys):
    stored = checkpoint(run_dir) | keys | {"probes": []}
    for name, value in (weights or {}).items():
        stored["state"]["agent"][name][:] = torch.as_tensor(value)
    torch.save(stored, run_dir / "checkpoint.pt")


def test_a_run_that_samples_takes_its_noise_as_an_input(tmp_path, capsys):
    PPO_MASK.train(tmp_path, env={"n": 4, "obs": "discrete"}, eval_episodes=0, eval_sample=True)
    change_checkpoint(tmp_path, {"actor.2.weight": 0, "actor.2.bias": np.log([1, 9, 3, 4])})
    given = {"obs": np.zeros(4000, np.int64), "mask": np.tile([True, False, True, True], (4000, 1))}
    noise = np.random.default_rng(0).random((4000, 4), np.float32)
    noise[0] = 1
    [actions] = exported(tmp_path)(given | {"noise": noise})
    assert np.bincount(actions) / 4000 == pytest.approx([1 / 8, 0, 3 / 8, 4 / 8], abs=0.02)
    assert "noise: float32 (batch, 4)" in capsys.readouterr().out


def test_a_game_takes_the_seat_if_it_needs_it(tmp_path):
    SELFPLAY.train(tmp_path, env_id="classic/tictactoe-v3", env_kwargs="{}", eval_episodes=0)
    given = {"observation": np.zeros((2, 3, 3, 2), np.int8), "mask": np.ones((2, 9), bool), "seat": np.array([0, 1])}

    # Seat i lights hidden unit i + 1, which votes for action i + 1.
    weights = {"actor_seat.weight": 100 * np.eye(3, 8), "actor.2.weight": 100 * np.eye(9, 8)}
    change_checkpoint(tmp_path, weights, needs_seat=True, greedy=True)
    assert exported(tmp_path, env_id="classic/tictactoe-v3")(given)[0].tolist() == [1, 2]


def test_a_continuous_action_lies_between_its_bounds_even_as_a_float32(tmp_path):
    DDPG.train(tmp_path, eval_episodes=0)
    change_checkpoint(tmp_path, {"actor.mlp.2.weight": 0, "actor.mlp.2.bias": [-99, 99]})  # at the low, and the high
    low, high = np.sort(np.random.default_rng(0).uniform([-3, 2], [-1, 5], (2, 100, 2)), 0)
    low[-1, 0] = 0
    obs = np.zeros((100, 3), np.float32)
    [[*actions, of_crossed_bounds]] = exported(tmp_path)({"obs": obs, "low": low, "high": high})
    assert np.array_equal(actions, list(map(DDPG.module.load(tmp_path), obs, low[:-1], high)))
    assert np.all((low[:-1] <= np.float32(actions)) & (np.float32(actions) <= high[:-1]))
    assert np.isnan(of_crossed_bounds[0])


class Assorted(gym.Env):
    observation_space = spaces.Discrete(1)
    action_space = spaces.Dict(
        a=spaces.Box(0, 9, (2, 1)), b=spaces.MultiDiscrete([2, 3], start=[-1, 4]), c=spaces.Box(-9, 0, (1,), float)
    )

    def conditional_action_mask(self, prefix):
        return np.ones(5) if len(prefix) == 1 else (None, None)

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, 0.0, True, False, {}


def test_parts_of_every_kind_are_one_flat_action(tmp_path):
    PPO_BOUNDED.train(tmp_path, env_id="test_export:Assorted", eval_episodes=0)
    given = {
        "obs": np.zeros(2, np.int64),
        "prefix": np.array([[7.0, 8, 0, 5, 0]] * 2),
        "prefix_count": np.array([0, 4]),
    }
    given["mask"] = np.array([[1, 0, 0, 0, 1], [0, 0, 0, 0, 0]], bool)
    given["low"] = given["high"] = np.array([[1.0, 2, -3], [0, 0, -0.1]])
    assert exported(tmp_path)(given)[0].tolist() == [[1, 2, -1, 6, -3], [7, 8, 0, 5, -0.1]]


class Fund(gym.Env):
    """Three shares sum to 1, and the first is at most half of the second."""

    observation_space = spaces.Discrete(1)
    action_space = spaces.Box(0, np.inf, (3,))
    reset, step = Assorted.reset, Assorted.step

    def action_constraints(self):
        return {"A_eq": [[1, 1, 1]], "b_eq": [1], "A_ub": [[2, -1, 0]], "b_ub": [0]}


def test_under_linear_constraints_a_file_takes_each_amounts_interval_and_its_action_meets_them(tmp_path):
    PPO_BOUNDED.train(tmp_path, "test_export:Fund", env_wrapper=("mask_tools:LinearConstraints",), eval_episodes=0)
    run, env = exported(tmp_path), LinearConstraints(Fund())
    obs, _ = env.reset()
    action, low, high = np.zeros((3, 3))
    for k in range(3):
        low[k], high[k] = env.conditional_action_mask(tuple(action[:k, None]))
        given = {"obs": obs, "prefix": action, "prefix_count": k, "low": low, "high": high}
        [[action]] = run({name: np.array([x]) for name, x in given.items()})
    assert action.sum() == pytest.approx(1) and 0 < 2 * action[0] <= action[1] and action[2] > 0
    assert action == pytest.approx(np.ravel(PPO_BOUNDED.module.load(tmp_path)(obs, env.conditional_action_mask)))

    with pytest.raises(InputError, match="trained on other spaces"):  # the env alone, without its adapter
        exported(tmp_path, env_id="test_export:Fund")


def train_edited(tmp_path, old, new):
    text = PPO_MASK.path.read_text()
    assert old in text
    path = tmp_path / "mine.py"
    path.write_text(text.replace(old, new) + f"\nopen({str(tmp_path / 'executed')!r}, 'w').close()\n")
    edited = as_script(PPO_MASK, path.read_text())
    edited.module.__file__ = str(path)
    edited.train(tmp_path / "run", env_id="envs:Packing-v0", eval_episodes=0)
    (tmp_path / "executed").unlink()
    return export.Args(tmp_path / "run", tmp_path / "policy.pt2", path)


def test_an_edited_script_is_executed_only_when_it_is_named(tmp_path):
    args = train_edited(tmp_path, "nn.Tanh", "nn.ELU")
    with pytest.raises(InputError, match=r"differs from our ppo_mask\.py.*--script"):
        export.main(export.Args(args.run_dir, args.out))
    assert not (tmp_path / "executed").exists()
    export.main(args)
    assert args.out.exists()

    args.script.write_text("from mask_tools.released import add_released_names")
    with pytest.raises(InputError, match=r"CHANGELOG\.md"):
        export.main(args)


def test_a_file_that_plays_differently_is_not_written(tmp_path):
    old = "saved.policy(Agent(saved.obs_space, saved.nvec, saved.args))"
    outside_act = f"policy = {old}\n    policy.form.to_env = lambda action, mask: mask.argmax()\n    return policy"
    args = train_edited(tmp_path, f"return {old}", outside_act)
    args.out.write_text("the last good one")
    with pytest.raises(InputError, match="differs from the policy's"):
        export.main(args)
    assert args.out.read_text() == "the last good one"


def test_an_edit_that_branches_on_a_value_is_refused(tmp_path):
    args = train_edited(tmp_path, "dist.mode if greedy", "dist.mode if greedy and mask.any()")
    with pytest.raises(InputError, match="cannot trace"):
        export.main(args)


def test_sampling_that_no_input_can_drive_is_refused(tmp_path):
    args = train_edited(tmp_path, "torch.rand_like(self.logits)", "torch.rand(self.logits.shape)")
    change_checkpoint(args.run_dir, greedy=False)
    with pytest.raises(InputError, match=r"plays by sampling.*--greedy"):
        export.main(args)


def test_a_checkpoint_without_spaces_needs_its_env(tmp_path):
    run_dir = ROOT / "tests/checkpoints/v2/ppo_mask"
    with pytest.raises(InputError, match="--env-id"):
        export.main(export.Args(run_dir, tmp_path / "policy.pt2"))
    flags = read_checkpoint(run_dir)["args"]
    export.main(export.Args(run_dir, tmp_path / "policy.pt2", env_id=flags["env_id"], env_kwargs=flags["env_kwargs"]))
    assert (tmp_path / "policy.pt2").exists()


def test_a_folder_that_cannot_be_written_gives_one_line_and_keeps_what_it_had(tmp_path):
    PPO_MASK.train(tmp_path / "run", eval_episodes=0)
    out = tmp_path / "policy.pt2"
    out.write_text("the last good one")
    with pytest.raises(InputError, match=r"^cannot write [^\n]*$"):
        export.main(export.Args(tmp_path / "run", out / "policy.pt2"))  # read-only would not stop root, but this does

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))  # a write fails halfway, as on a full disk
    try:
        with pytest.raises(InputError, match=r"^cannot write [^\n]*$"):
            export.main(export.Args(tmp_path / "run", out))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path.name for path in tmp_path.iterdir()} == {"run", out.name} and out.read_text() == "the last good one"


def test_what_is_too_large_for_a_file_is_refused(tmp_path, monkeypatch):
    PER_ACTION.train(tmp_path, env_id="item_envs:Network", eval_episodes=0)
    monkeypatch.setattr(files, "MOST_ONNX_BYTES", 100)
    with pytest.raises(InputError, match=r"at most 100: use \.pt2"):
        exported(tmp_path, ".onnx")
    monkeypatch.setattr(inputs, "MOST_NODES", 2)
    with pytest.raises(InputError, match="at most 2 nodes"):
        exported(tmp_path)
    assert not list(tmp_path.glob("*policy*"))
