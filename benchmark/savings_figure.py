"""Draws docs/savings.png from seed 1 of the learning study.

python -m mask_tools.study benchmark/studies/learning.toml --only 'savings*/1'
python -m benchmark.savings_figure
"""

from pathlib import Path

import numpy as np
import tyro
from matplotlib.figure import Figure

import ddpg_bounded
from envs.savings import SavingsEnv
from extras import ppo_bounded

WEALTH = np.geomspace(0.15, 5, 80)
LEARNERS = {"ddpg": ddpg_bounded, "ddpg-clip": ddpg_bounded, "beta": ppo_bounded}


def main(study: Path = Path("runs/learning"), out: Path = Path("docs/savings.png")) -> None:
    figure = Figure(figsize=(9, 3.7), layout="constrained")
    for panel, task, wage in zip(figure.subplots(1, 2), ("savings", "savings+wage"), (0.0, 0.2)):
        env = SavingsEnv(wage)
        exact = env.optimal_consumption(WEALTH, ddpg_bounded.Args.gamma)
        panel.plot(WEALTH, exact / WEALTH, color="0.75", linewidth=6, label="exact")
        for learner, script in LEARNERS.items():
            policy = script.load(study / task / learner / "1", env)
            amounts = [policy(env.observe(wealth), 0, wealth, deterministic=True).item() for wealth in WEALTH]
            panel.plot(WEALTH, amounts / WEALTH, label=learner)
        panel.set(xscale="log", xlabel="wealth", ylabel="share consumed", ylim=(0, 1.05), title=f"A wage of {wage:g}")
        panel.legend(frameon=False)
    figure.savefig(out, dpi=100)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
