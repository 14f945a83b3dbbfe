"""Saves a wandb workspace that shows the runs of --track: one line for each task and strategy, the mean over seeds.

    python -m mask_tools.dashboard
    python -m mask_tools.dashboard --study my_study --task maze

It adds a saved view to the project, and changes no other.
"""

from dataclasses import dataclass
from pathlib import Path

import wandb

from mask_tools.errors import InputError, run_program
from mask_tools.optional import needs_extra
from mask_tools.studies.names import wandb_name

with needs_extra("dashboard"):
    import wandb_workspaces.reports.v2 as reports
    import wandb_workspaces.workspaces as workspaces

X_AXIS = "global_step"
PPO_LOSSES = ("policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "explained_variance")
SECTIONS = {
    "Returns": ["charts/episodic_return", "charts/episodic_length", "charts/SPS"],
    "Evaluation": ["eval/return_mean"],
    "Masks": ["masks/legal_share", "masks/illegal_probability", "masks/illegal_actions"],
    "Losses of PPO": [f"losses/{name}" for name in PPO_LOSSES],
    "Losses of DQN": ["losses/td_loss", "losses/q_values"],
    "Bounds, and losses of DDPG": ["bounds/on_bound_share", "losses/qf1_loss", "losses/actor_loss"],
}
OPEN_SECTIONS = 4  # the others are empty in most projects


@dataclass
class Args:
    wandb_project_name: str = "masked-rl"  # the wandb project
    wandb_entity: str | None = None  # the wandb team (None: your default one)
    study: str | None = None  # show only this study, by its name or file (None: all runs, by env and --exp-name)
    task: str | None = None  # show only this task of the study, or without --study this env id


def panel(tag: str) -> reports.LinePlot:
    return reports.LinePlot(title=tag, x=X_AXIS, y=[tag], groupby_aggfunc="mean", groupby_rangefunc="minmax")


def make_workspace(args: Args, entity: str) -> workspaces.Workspace:
    filters = [workspaces.Metric("State").notin(["crashed", "failed", "killed"])]  # a study starts those again
    if args.study:
        study = Path(args.study).stem if args.study.lower().endswith(".toml") else args.study
        filters.append(workspaces.Config("study") == wandb_name(study))
        keys = ["task", "strategy", "fingerprint"]  # the last keeps runs from before a --rerun apart
    else:
        study = "all runs"
        keys = ["env_id", "env_kwargs", "exp_name"]
    if args.task:
        filters.append(workspaces.Config(keys[0]) == (wandb_name(args.task) if args.study else args.task))
    sections = [
        workspaces.Section(name=name, panels=[panel(tag) for tag in tags], is_open=i < OPEN_SECTIONS)
        for i, (name, tags) in enumerate(SECTIONS.items())
    ]
    return workspaces.Workspace(
        entity=entity,
        project=args.wandb_project_name,
        name=": ".join(wandb_name(name) for name in (study, args.task) if name),
        sections=sections,
        settings=workspaces.WorkspaceSettings(x_axis=X_AXIS, max_runs=50),
        runset_settings=workspaces.RunsetSettings(
            filters=workspaces.And(*filters), groupby=[workspaces.Config(key) for key in keys]
        ),
    )


def main(args: Args) -> None:
    try:
        if not wandb.login(prompt=False, verify=False):
            raise InputError("there is no wandb login: run `wandb login`, or set WANDB_API_KEY, and unset WANDB_MODE")
        entity = args.wandb_entity or wandb.Api().default_entity
        if not entity:
            raise InputError("your wandb account has no default team: give --wandb-entity")
        workspace = make_workspace(args, entity)
        workspace.save()
    except (wandb.Error, ValueError) as error:
        raise InputError(f"wandb did not save the workspace in {args.wandb_project_name}: {error}") from error
    print(workspace.url)


if __name__ == "__main__":
    run_program(main, Args, __doc__)
