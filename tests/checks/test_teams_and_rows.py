"""The doctor on envs for the scripts for teams and for rows."""

import re

import pytest
from test_doctor import briefly  # noqa: F401

from mask_tools.checks.plan import Doubt, Refusal
from mask_tools.doctor import Args, Report, diagnose

TEAM = "extras/ppo_team_mask.py"
PER_ACTION = "extras/ppo_per_action.py"


@pytest.mark.parametrize(
    ("env_id", "script", "wrappers"),
    [
        ("team_envs:Guessing", TEAM, ('mask_tools:Team{"reward": "sum"}',)),
        ("team_envs:Smac", TEAM, ('mask_tools:Team{"reward": "shared"}',)),
        ("team_envs:Shared", TEAM, ('mask_tools:Team{"reward": "shared"}',)),
        ("team_envs:Board", TEAM, ()),
        ("envs:Crates-v0", TEAM, ()),
        ("item_envs:Line", PER_ACTION, ()),
        ("item_envs:Network", PER_ACTION, ()),
        ("envs.job_shop:JobShop", PER_ACTION, ()),
    ],
)
def test_the_command(env_id, script, wrappers):
    plan = diagnose(Args(env_id), Report())
    assert (plan.script, plan.wrappers) == (script, wrappers)


def test_it_asks_whether_a_reward_that_it_never_saw_is_shared():
    with pytest.raises(Doubt, match="is the reward shared") as doubt:
        diagnose(Args("team_envs:NeverPaid"), Report())
    assert len(doubt.value.answers) == 3


def test_a_teams_inverted_masks_are_named():
    with pytest.raises(Refusal, match="inverted"):
        diagnose(Args("team_envs:Inverted"), Report())


@pytest.mark.parametrize(("env_id", "has_rows"), [("envs:Packing-v0", True), ("envs:Maze-v0", False)])
def test_it_suggests_the_script_for_rows_where_shapes_fit(env_id, has_rows):
    report = Report()
    assert diagnose(Args(env_id), report).script == "ppo_mask.py"
    assert (PER_ACTION in str(report)) == has_rows


def test_agents_with_rewards_of_their_own_get_both_commands_and_a_tested_mask():
    report = Report()
    assert diagnose(Args("team_envs:EachItsOwn"), report).script == "extras/ppo_selfplay_mask.py"
    assert re.search(f"for their sum: python .*{TEAM}", str(report))
    assert "the forbidden actions were refused" in str(report) and "could not be confirmed" not in str(report)
