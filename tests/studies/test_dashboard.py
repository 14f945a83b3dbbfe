"""Tracked studies through the real wandb, offline, and the workspace as an object. Nothing connects to a server."""

import json
import subprocess
import sys

import pytest
import wandb
import yaml
from scripts import DDPG, DQN, PPO_MASK, ROOT, scalars
from wandb_workspaces import workspaces

from mask_tools import dashboard, study
from mask_tools.errors import InputError
from mask_tools.studies.names import wandb_name
from minimal import ppo_mask as minimal_ppo

REAL = """
seeds = [1]
[[grid]]
tasks = { "size=9, it's +1" = "Taxi-v4" }
flags = "--env-id $task --total-timesteps 512 --num-envs 2 --num-steps 256 --update-epochs 1 --eval-episodes 1"
strategies = { "ppo+mask" = "ppo_mask.py", minimal = "minimal/ppo_mask.py" }
"""


def test_each_panel_shows_a_tag_that_a_real_run_logs_as_a_mean_over_seeds(tmp_path):
    logged = set()
    for script in (PPO_MASK, DQN, DDPG):
        script.train(tmp_path / script.name)
        logged |= scalars(tmp_path / script.name).keys()
    panels = [
        panel for section in dashboard.make_workspace(dashboard.Args(), "team").sections for panel in section.panels
    ]
    assert len(panels) > 10 and {tag for panel in panels for tag in panel.y} <= logged
    assert {(panel.x, panel.groupby_aggfunc) for panel in panels} == {("global_step", "mean")}


def leet(*words):
    output = subprocess.check_output([sys.executable, "-m", "wandb", "leet", *words], text=True)
    return [json.loads(line) for line in output.splitlines()]


def test_a_tracked_study_gives_wandb_what_the_dashboard_filters_groups_and_plots_by(here, monkeypatch):
    for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(here))
    (here / "real.toml").write_text(REAL)
    study.main(study.Args("real.toml", track=True))
    view = dashboard.make_workspace(dashboard.Args(study="real.toml", task="size=9, it's +1"), "team").runset_settings
    everything = dashboard.make_workspace(dashboard.Args(), "team").runset_settings
    groups = set()
    for file in here.glob("wandb/offline-run-*/*.wandb"):
        records = leet("inspect", "--json", file)
        run = next(record["run"] for record in records if record["type"] == "run")
        config = run["config"]["update"]
        assert f"'{config['study']}'" in view.filters and f"'{config['task']}'" in view.filters
        assert run["tags"] == ["real"] and run["job_type"] == config["task"]
        groups |= {tuple(config[key.name] for key in settings.groupby) for settings in (view, everything)}
        history = [record["history"]["item"] for record in records if record["type"] == "history"]
        for tag in ("charts/episodic_return", "eval/return_mean", "masks/legal_share", "losses/entropy"):
            assert any(tag in point and dashboard.X_AXIS in point for point in history)
    assert len(groups) == 4  # each view has a line for each of the two scripts


@pytest.mark.parametrize("name", ["size=9", "ppo+mask", "a,b", "x" * 65, "it's 4\u00d74", "a\\b"])
def test_any_name_becomes_one_that_wandb_and_its_views_take(name):
    taken = wandb_name(name)
    assert len(taken) <= 64 and "," not in taken and taken != wandb_name(f"{name}+")
    view = dashboard.make_workspace(dashboard.Args(study=name, task=name), "team")
    filters = json.dumps(view._to_model().spec.section.run_sets[0].filters)
    assert filters.count(json.dumps(taken)) == 2


def test_a_minimal_and_a_full_script_get_lines_of_their_own():
    keys = [key.name for key in dashboard.make_workspace(dashboard.Args(), "team").runset_settings.groupby]
    full, small = (vars(script.Args(env_id="Taxi-v4")) for script in (PPO_MASK.module, minimal_ppo))
    assert [full[key] for key in keys] != [small[key] for key in keys]


def test_the_sweep_logs_to_the_project_that_the_dashboard_shows():
    sweep = yaml.safe_load((ROOT / "benchmark/sweep.yaml").read_text())
    assert sweep["project"] == dashboard.Args.wandb_project_name == PPO_MASK.module.Args().wandb_project_name


def test_without_a_login_it_says_how_to_get_one():
    with pytest.raises(InputError, match="run `wandb login`"):  # the tests run wandb offline
        dashboard.main(dashboard.Args())


def test_with_a_login_the_view_is_saved_and_its_address_printed(monkeypatch, capsys):
    saved = []

    def upsert(view):
        saved.append(view)
        return {"upsertView": {"view": {"id": "1", "name": view.name, "updatedAt": None}}}

    monkeypatch.setattr(wandb, "login", lambda **_: True)
    monkeypatch.setattr(workspaces._api, "upsert_view2", upsert)
    monkeypatch.setattr(workspaces._api, "app_url", lambda: "http://127.0.0.1")
    dashboard.main(dashboard.Args(wandb_entity="team", study="mine"))
    assert [(view.entity, view.project, view.display_name) for view in saved] == [("team", "masked-rl", "mine")]
    assert capsys.readouterr().out.startswith("http://127.0.0.1/team/masked-rl")
