"""A checkpoint holds no code. It holds a few states with the agent's actions, to show whether a script is the same."""

from torch import Tensor, nn

from mask_tools.errors import InputError
from mask_tools.evaluating.player import Player, in_eval_mode
from mask_tools.reading.forms import Form
from mask_tools.stepping.envs import Envs
from mask_tools.stepping.making import global_generators_kept

MOST_STATES = 128
MOST_BYTES = 2**20

Probe = list[Tensor]  # a batch of observations, their masks or bounds, their seats, and then the greedy actions


def greedy_actions(agent: nn.Module, form: Form, probe: Probe) -> Tensor:
    device = next(agent.parameters()).device
    with in_eval_mode(agent), global_generators_kept():
        return Player(agent, form, greedy=True)(*(tensor.to(device) for tensor in probe[:3])).cpu()


def differing(actions: Tensor, stored: Tensor) -> int:
    if actions.shape != stored.shape:
        return len(stored)
    if stored.is_floating_point():
        return int(((actions - stored).abs() > 1e-3 * stored.abs().amax(0)).flatten(1).any(1).sum())
    return int((actions != stored).flatten(1).any(1).sum())


class Probes:
    """The states at the latest log entries."""

    def __init__(self) -> None:
        self.batches: list[Probe] = []

    def add(self, envs: Envs) -> None:
        most = min(MOST_STATES, max(1, MOST_BYTES // (envs.obs[0].nbytes + envs.mask[0].nbytes)))
        self.batches.append([tensor[:most].to("cpu", copy=True) for tensor in (envs.obs, envs.mask, envs.seat)])
        self.batches = self.batches[-min(16, max(1, most // envs.num_envs)) :]

    def answered_by(self, agent: nn.Module, form: Form) -> list[Probe]:
        return [[*probe, greedy_actions(agent, form, probe)] for probe in self.batches]


def require_same_actions(agent: nn.Module, form: Form, probes: list[Probe]) -> None:
    """Other hardware may break a near tie the other way, so one state in twenty may differ."""
    wrong = sum(differing(greedy_actions(agent, form, probe), probe[3]) for probe in probes)
    total = sum(len(probe[3]) for probe in probes)
    if wrong > total / 20:
        raise InputError(
            f"with the stored weights, this script acts differently from the one that trained them, in {wrong} of "
            f"{total} stored states. Open the run with that script, of which its folder keeps a copy. To train an "
            "edited network from these weights, use --init-from"
        )
