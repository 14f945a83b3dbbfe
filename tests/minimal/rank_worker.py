"""What each of two ranks runs under torchrun: several short trainings, whose records go into records-RANK.pt."""

import contextlib
import os
from pathlib import Path
from unittest import mock

import torch
from minimal_toys import ByMethod, register, updates
from torch import distributed

from minimal import ppo_mask_torchrun

# Adam and clipping would both hide a gradient of the wrong size, so the gradients are compared unclipped.
JOINED = {"total_timesteps": 120, "update_epochs": 2, "max_grad_norm": 1e9, "clip_vloss": True, "norm_adv": True}


def record(script, **flags):
    """The weights, gradients and observations before each optimiser step."""
    seen = updates(script, only=["agent", "b_obs"], **flags)
    return {
        "weights": torch.stack([torch.cat([p.data.flatten() for p in step.agent.parameters()]) for step in seen]),
        "gradients": torch.stack([torch.cat([p.grad.flatten() for p in step.agent.parameters()]) for step in seen]),
        "obs": seen[0].b_obs,
    }


def record_without_chance(script, **flags):
    """Plays the first legal action and leaves the batch in order, so that only the envs' seeds matter."""
    with (
        mock.patch.object(script.CategoricalMasked, "sample", lambda dist: dist.mask.int().argmax(-1)),
        mock.patch.object(torch, "randperm", torch.arange),
    ):
        return record(script, **flags)


def main():
    rank = int(os.environ["RANK"])
    script = ppo_mask_torchrun
    records = {}
    Path(f"rank-{rank}").mkdir()
    with contextlib.chdir(f"rank-{rank}"):
        # Starting processes is slow, so all the trainings share the group that the first one makes.
        with mock.patch.object(distributed, "destroy_process_group"):
            records["joined"] = record_without_chance(script, num_envs=[1, 4][rank], **JOINED)
            mock.patch.object(distributed, "init_process_group").start()
            try:
                record(script, total_timesteps=[64, 128][rank])
            except ValueError as error:
                records["error"] = str(error)
            # Cut in 4 by chunk(), 5 decisions would make 3 minibatches and 8 would make 4.
            uneven = {"num_envs": [5, 8][rank], "num_steps": 1, "num_minibatches": 4, "total_timesteps": 130}
            records["uneven"] = record(script, update_epochs=4, target_kl=1e-4, exp_name="uneven", **uneven)
        records["even"] = record(script, env_id=register(ByMethod), exp_name="even")
    records["group is left open"] = distributed.is_initialized()
    torch.save(records, f"records-{rank}.pt")


if __name__ == "__main__":
    main()
