"""Small envs to try the scripts on. Importing this package registers their ids, as in `--env-id envs:Maze-v0`."""

from typing import Any

import gymnasium as gym
import pettingzoo

gym.register("Maze-v0", "envs.maze:MazeEnv")
gym.register("MazeLocal-v0", "envs.maze:MazeEnv", kwargs={"view": "local"})
gym.register("Harvest-v0", "envs.harvest:HarvestEnv")
gym.register("Savings-v0", "envs.savings:SavingsEnv")
gym.register("Machines-v0", "envs.machines:MachinesEnv")
gym.register("Restock-v0", "envs.restock:RestockEnv")
gym.register("Packing-v0", "envs.knapsack:KnapsackEnv")  # or-gymnasium has the name Knapsack
gym.register("Crates-v0", "envs.crates:CratesEnv")
gym.register("Vault-v0", "envs.vault:VaultEnv")
gym.register("Cards-v0", "envs.cards:CardsEnv")
pettingzoo.register("aec", "CardsAEC-v0", "envs.cards:CardsAEC")
pettingzoo.register("aec", "TicTacToe-v0", "envs.tictactoe:TicTacToe")
# The adapter checks its own use, and each wrapper would slow it down.
UNWRAPPED: dict[str, Any] = {"disable_env_checker": True, "order_enforce": False}
for size in (4, 10, 16, 24):
    gym.register(
        f"MicrortsMining{size}x{size}-v0", "envs.microrts:MicrortsMiningEnv", kwargs={"size": size}, **UNWRAPPED
    )
for size in (8, 10, 16):
    for name, form in ("Battle", "BattleEnv"), ("BattleByUnit", "BattleByUnitEnv"):
        gym.register(f"Microrts{name}{size}x{size}-v0", f"envs.battle:{form}", kwargs={"size": size}, **UNWRAPPED)
