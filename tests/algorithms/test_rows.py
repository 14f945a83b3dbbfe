import json
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from item_envs import Columns, Padded, Parts, Tangle, Tour, Wager
from scripts import PER_ACTION

from extras.ppo_per_action import Agent, Args, Attend, Inputs, load
from mask_tools import InputError, ItemSpace, Step
from mask_tools.reading.items import ItemObservations

ROW = spaces.Box(-9, 9, (3,))
LEARN = {"num_envs": 8, "num_steps": 32, "update_epochs": 4, "hidden_sizes": (16, 16), "learning_rate": 0.01}
LEARN |= {"total_timesteps": 2500, "eval_episodes": 50}


def outputs(space, num_actions, obs, mask, **flags):
    """The legal rows' logits, and the value. The weights and statistics are the same for any size."""
    reader = ItemObservations(space, spaces.Discrete(num_actions), "none")
    torch.manual_seed(0)
    agent = Agent(reader.space, Args(**flags))
    batch = torch.tensor(reader(obs))[None], torch.tensor([mask]).bool()
    agent.update_statistics(*batch)
    with torch.no_grad():
        inputs = agent.inputs(*batch)
        return np.append(100 * agent.get_logits(inputs)[batch[1]].numpy(), agent.get_value(inputs).numpy())


@pytest.mark.parametrize("attention", [False, True])
def test_padding_and_the_order_of_rows_change_nothing(attention):
    rows = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
    mask = [1, 0, 1, 1]

    def of_array(rows, mask, **flags):
        return outputs(spaces.Box(-9, 9, rows.shape), len(rows), rows, mask, attention=attention, **flags)

    plain = of_array(rows, mask)
    assert of_array(np.pad(rows, ((2, 5), (0, 0))), [0, 0, *mask, *[0] * 5]) == pytest.approx(plain, abs=1e-5)
    listed = outputs(spaces.Sequence(ROW), 7, tuple(rows), [*mask, 0, 0, 0], attention=attention)
    assert listed == pytest.approx(plain, abs=1e-5)
    assert of_array(rows[::-1], mask[::-1]) == pytest.approx(plain[[2, 1, 0, 3]], abs=1e-5)

    changed = rows + np.array([0, 1, 0, 0], np.float32)[:, None]  # a masked row that is no padding
    assert of_array(changed, mask) != pytest.approx(plain, abs=1e-3)
    assert of_array(changed, mask, hide_masked=True) == pytest.approx(of_array(rows, mask, hide_masked=True))


def test_a_node_hears_only_its_neighbours():
    def of_node_0(changed):
        nodes = np.ones((4, 3), np.float32)
        nodes[changed] += 1
        graph = spaces.GraphInstance(nodes, None, np.array([[0, 1], [2, 0], [3, 1]]))
        return outputs(spaces.Graph(ROW, None), 5, graph, [1, 0, 0, 0, 0], norm_obs=False)[0]

    assert of_node_0([3]) == of_node_0([])
    assert len({of_node_0([]), of_node_0([1]), of_node_0([2])}) == 3


def test_sparse_attention_on_a_complete_graph_is_torchs_dense_attention():
    layer = Attend(8, 8, ItemSpace(5, 1, edge_features=0))
    x, present = 10 * torch.randn(1, 5, 8), torch.ones(1, 5).bool()  # large enough for a plain exp to overflow
    pairs = torch.cartesian_prod(torch.arange(5), torch.arange(5))
    ends = torch.cat([pairs, pairs[7:8], pairs[:3]])  # one edge is doubled, and the last three are padding
    shares = torch.tensor([*[1] * 7, 0.5, *[1] * 17, 0.5, 0, 0, 0])
    sparse = layer(x, Inputs(x, present, ends, shares, torch.zeros(len(ends), 1)))
    torch.testing.assert_close(sparse, layer(x, Inputs(x, present)), atol=1e-3, rtol=1e-4)


def test_graphs_score_the_same_alone_stacked_and_in_pieces():
    env = Tangle()
    reader = ItemObservations(env.observation_space, env.action_space, "none")
    agent = Agent(reader.space, Args(hidden_sizes=(8, 8)))
    steps = []
    for seed in range(5):
        obs, mask = torch.tensor(reader(env.reset(seed=seed)[0]))[None], torch.tensor(env.action_masks())[None]
        steps.append(Step._make([mask] * len(Step._fields))._replace(obs=obs, next_obs=obs))
    assert len({step.obs.shape for step in steps}) > 1

    def values_and_gradient(batches):
        values = torch.cat([agent.in_pieces(agent.get_value, *batch) for batch in batches])
        return values, torch.autograd.grad(values.sum(), list(agent.critic.parameters()))

    alone = values_and_gradient([(step.obs, step.mask) for step in steps])
    obs, mask = Step.stack(steps).obs[:, 0], Step.stack(steps).mask[:, 0]
    torch.testing.assert_close(values_and_gradient([(obs, mask)]), alone)
    torch.testing.assert_close(values_and_gradient([(torch.nn.functional.pad(obs, (0, 100_000)), mask)]), alone)


def test_two_graphs_over_the_same_nodes_by_hand():
    graph = spaces.Graph(spaces.Discrete(2), spaces.Box(0, 9, (1,)))
    reader = ItemObservations(spaces.Tuple([graph, graph]), spaces.Discrete(3), "none")
    first = spaces.GraphInstance(np.array([0, 1]), np.float32([[5], [6]]), np.array([[0, 1], [1, 1]]))
    second = spaces.GraphInstance(np.array([1, 1]), np.float32([[7]]), np.array([[0, 1]]))
    obs = torch.tensor(reader((first, second)))
    assert [part.tolist() for part in reader.space.items(obs)] == [[[1, 0, 0, 1], [0, 1, 0, 1], [0] * 4], [1, 1, 0]]
    ends, shares, given, features = (part.tolist() for part in reader.space.edges(obs))
    assert ends == [[0, 1], [1, 1], [0, 1], [0, 0]] and given == [True, True, True, False]
    assert shares == [0.5, 1, 0.5, 1] and features == [[5, 0], [6, 0], [0, 7], [0, 0]]


@pytest.mark.parametrize("stack", [False, True])
def test_items_of_many_parts_are_flattened_as_gymnasium_does(stack):
    counts = spaces.MultiDiscrete([[2, 3], [4, 2]], start=[[1, 0], [0, -1]])
    item = spaces.Tuple([Parts.node, counts, spaces.MultiBinary(2), spaces.Box(0, 1, (2, 2)), spaces.Text(3)], seed=0)
    items = [item.sample() for _ in range(5)]
    stacked = gym.vector.utils.concatenate(item, items, gym.vector.utils.create_empty_array(item, 5))
    reader = ItemObservations(spaces.Sequence(item, stack=stack), spaces.Discrete(5), "none")
    rows, _ = reader.space.items(reader(stacked if stack else items))
    np.testing.assert_array_equal(rows, [spaces.flatten(item, one) for one in items])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"nodes": np.array([0, 2])}, "a value is outside Discrete"),
        ({"nodes": np.zeros(4, int)}, "has 4 items, but there are only 3 actions"),
        ({"edges": None}, "the edges of the observation are no batch of Box"),
        ({"edges": np.ones((2, 3))}, "has 2 edges, but 1 edge_links"),
        ({"edge_links": np.array([[0, 2]])}, "with the numbers of the 2 nodes"),
    ],
)
def test_a_graph_that_does_not_fit_its_space_is_refused(change, message):
    reader = ItemObservations(spaces.Graph(spaces.Discrete(2), ROW), spaces.Discrete(3), "none")
    with pytest.raises(InputError, match=message):
        reader(spaces.GraphInstance(np.array([0, 1]), np.ones((1, 3)), np.array([[0, 1]]))._replace(**change))


def test_rows_and_context_by_hand():
    space = spaces.Dict(kind=spaces.MultiDiscrete([3, 3]), size=spaces.Box(0, 9, (2,)), time=spaces.Discrete(3))
    obs = {"kind": np.array([2, 0]), "size": np.array([5, 7]), "time": 1}
    reader = ItemObservations(space, spaces.Discrete(2), "none")
    rows, filled = reader.space.items(reader(obs))
    assert rows.tolist() == [[0, 0, 1, 5, 0, 1, 0], [1, 0, 0, 7, 0, 1, 0]]
    assert filled.all()
    named = ItemObservations(space, spaces.Discrete(2), "none", ("kind",))
    assert named.space.items(named(obs))[0][1].tolist() == [1, 0, 0, 5, 7, 0, 1, 0]


@pytest.mark.parametrize(
    ("space", "named", "message"),
    [
        (spaces.Box(0, 1, (4, 4)), (), "Name with --rows"),
        (spaces.Dict(a=spaces.Box(0, 1, (4,)), b=spaces.Box(0, 1, (2, 4))), (), "Name with --rows"),
        (spaces.Box(0, 1, (5, 2)), (), "as long as the 4 actions"),
        (spaces.Box(0, 1, (4, 2)), ("jobs",), "entries are"),
    ],
)
def test_doubtful_shapes_are_not_guessed(space, named, message):
    with pytest.raises(InputError, match=message):
        ItemObservations(space, spaces.Discrete(4), "none", named)


def test_a_mask_may_not_allow_a_missing_row(tmp_path):
    with pytest.raises(InputError, match="the mask allows item 5, but there are"):
        PER_ACTION.train(tmp_path, "item_envs:AllowsTooMany")


@pytest.mark.parametrize(("name", "low", "high"), [("Network", 3.7, 4), ("Tolls", 3.7, 4), ("NoEdges", 0, 2.6)])
def test_it_learns_what_the_observation_tells(name, low, high, tmp_path):
    assert low <= PER_ACTION.train(tmp_path, f"item_envs:{name}", **LEARN)["eval_return_mean"] <= high


@pytest.mark.parametrize(("norm_adv", "choice"), [(False, 0), (True, 1)])
def test_a_rare_large_loss_counts_in_full_unless_advantages_are_standardised(norm_adv, choice, tmp_path):
    small = {"hidden_sizes": (8,), "num_envs": 32, "total_timesteps": 10_000, "learning_rate": 0.005}
    PER_ACTION.module.train(Args(env_id="item_envs:Wager", run_dir=str(tmp_path), norm_adv=norm_adv, **small))
    assert load(tmp_path)(Wager.items, [1, 1], deterministic=True) == choice


@pytest.mark.parametrize("make", [Parts, Columns])
def test_items_of_several_parts_are_learned_and_load_without_their_env(make, tmp_path):
    try:
        env = make()
    except (AssertionError, TypeError):
        pytest.skip("this version of Gymnasium has no such space")
    PER_ACTION.train(tmp_path, f"item_envs:{make.__name__}", **LEARN | {"total_timesteps": 1000, "eval_episodes": 0})
    policy = load(tmp_path)
    assert policy.form.observation_space == env.observation_space
    for seed in range(30):
        action = policy(env.reset(seed=seed)[0], env.action_masks())
        assert action == env.paying and action in env.action_space
    assert policy.form.action_space.dtype == env.action_space.dtype


def test_a_policy_refuses_other_units_but_takes_other_sizes(tmp_path):
    def play(env):
        return load(tmp_path, env)(env.reset(seed=0)[0], env.action_masks())

    PER_ACTION.train(tmp_path, "item_envs:Tour")
    assert play(Tour(cities=100)) in range(100)
    with pytest.raises(InputError, match="far outside those of training"):
        play(Tour(side=500))
    with pytest.raises(InputError, match="far outside those of training"):
        PER_ACTION.train(tmp_path, "item_envs:Tour", {"side": 500}, eval_only=True)


@pytest.mark.parametrize(
    ("env_id", "small", "large"),
    [
        ("envs.job_shop:JobShop", {"jobs": 3, "machines": 3}, {"jobs": 30, "machines": 10}),
        ("envs:Packing-v0", {"num_items": 8}, {"num_items": 300}),
    ],
)
def test_a_much_larger_problem_is_not_taken_for_other_units(env_id, small, large, tmp_path):
    PER_ACTION.train(tmp_path, env_id, small)
    result = PER_ACTION.train(tmp_path, env_id, large, eval_only=True, eval_episodes=1, num_envs=1)
    assert np.isfinite(result["eval_return_mean"])


def test_a_graph_takes_room_for_its_nodes_and_edges_alone(tmp_path):
    nodes = 50_000  # a matrix of all pairs would take 10 GB for each state
    flags = {"num_envs": 1, "num_steps": 2, "total_timesteps": 2, "hidden_sizes": (4, 4), "eval_episodes": 0}
    assert PER_ACTION.train(tmp_path, "item_envs:Chain", {"nodes": nodes}, **flags)["global_step"] == 2


@pytest.mark.parametrize("env", [{"nodes": 100_000}, {"nodes": 1000, "grows_after": 2}])
def test_graphs_that_would_not_fit_in_memory_are_refused_at_first_sight(env, tmp_path, monkeypatch):
    sizes = {"SC_PHYS_PAGES": 2**20, "SC_PAGE_SIZE": 4096}  # 4 GB
    monkeypatch.setattr(os, "sysconf", lambda name, real=os.sysconf: sizes.get(name) or real(name))
    with pytest.raises(InputError, match=r"of memory.*lower --num-envs or --num-steps"):
        PER_ACTION.train(tmp_path, "item_envs:Chain", env, num_envs=8, num_steps=128)


def same_step_limit(num_envs):
    """After a time limit, its masks are already those of the next episode."""
    makers = [lambda: gym.wrappers.TimeLimit(Padded(), 2)] * num_envs
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode.SAME_STEP)
    envs.action_masks = lambda: np.array(envs.call("action_masks"))
    return envs


def test_a_time_limit_that_hides_its_last_mask_is_refused_since_the_critic_reads_it(tmp_path):
    with pytest.raises(InputError, match="a time limit cut the episode"):
        PER_ACTION.train(tmp_path, f"{__name__}:same_step_limit")


def test_the_best_of_many_episodes_is_kept_and_can_be_replayed(tmp_path):
    result = PER_ACTION.train(tmp_path, eval_best_of=40, eval_episodes=5, eval_sample=True, learning_rate=0)
    assert result["eval_best_of_return_mean"] > result["eval_return_mean"] + 1
    episodes = json.loads((tmp_path / "best_episodes.json").read_text())["episodes"]
    assert len({episode["seed"] for episode in episodes}) == 5
    assert np.mean([episode["return"] for episode in episodes]) == result["eval_best_of_return_mean"]
    for episode in episodes:
        env = Padded()
        env.reset(seed=episode["seed"])
        assert sum(env.step(action)[1] for action in episode["actions"]) == episode["return"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_best_of_in_a_full_folder_says_so_in_one_line_and_keeps_the_earlier_episodes(tmp_path):
    PER_ACTION.train(tmp_path, eval_best_of=2)
    earlier = (tmp_path / "best_episodes.json").read_text()
    (tmp_path / ".best_episodes.draft.json").symlink_to("/dev/full")
    with pytest.raises(InputError, match=r"^cannot write .*best_episodes.json.*disk full.*$"):
        PER_ACTION.train(tmp_path, eval_only=True, eval_best_of=3)
    assert (tmp_path / "best_episodes.json").read_text() == earlier


@pytest.mark.parametrize(("name", "cause"), [("Unseeded", "first observations"), ("HiddenLuck", "different returns")])
def test_best_of_refuses_an_env_that_does_not_repeat_before_it_trains(name, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        PER_ACTION.train(tmp_path, f"item_envs:{name}", eval_best_of=2)
    assert not (tmp_path / "checkpoint.pt").exists()
