"""Edits a copy of a full script, as a user would, and imports it."""

import re
import textwrap
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import pytest
from scripts import ALL, DDPG, DQN, LSTM, PPO_BOUNDED, PPO_FULL, PPO_MASK, ROOT, SELFPLAY, as_script, scalars

from mask_tools.standalone import standalone

ALONE = replace(PPO_MASK)  # edited after mask_tools.standalone has made it one file
EDITABLE = [*ALL, pytest.param(ALONE, id="standalone")]

# Patterns for the start of a line that every script has once.
AGENT_CLASS = r"class Agent\("
LAST_NETWORK = r"self\.(critic|q_network|qf1) = "
NORMALISER = r"self\.normalise = ObsNorm\("
A_FLAG = r"gamma: "
OPTIMIZER = r"(actor_)?optimizer = torch\.optim\.Adam\("
RESTORE = r"run\.restore\("
LOG = r"run\.log\(metrics\)"


class Layout(NamedTuple):
    """Where a script's Agent keeps the parts of its policy, as they are written after `agent.`"""

    mlp: str  # an nn.Sequential
    first: str  # the first linear layer
    head: str  # the last one
    reader: str  # the module that is given the observations
    reader_outputs: str = "args.hidden_sizes[0]"  # how many numbers that must give


PLAIN = Layout("actor", "actor[0]", "actor[-1]", "actor[0]")
BOUNDED = Layout("actor.mlp", "actor.mlp[0]", "actor.mlp[-1]", "actor.encoder", "flatdim(obs_space)")
LAYOUTS = {
    PPO_MASK.name: PLAIN,
    SELFPLAY.name: PLAIN,
    PPO_FULL.name: Layout("body", "body[0]", "heads[0]", "body[0]"),
    LSTM.name: Layout("actor.body", "actor.body[0]", "actor.head", "actor.body[0]"),
    DQN.name: Layout("q_network.layers", "q_network.input_layer", "q_network.layers[-1]", "q_network.input_layer"),
    DDPG.name: BOUNDED,
    PPO_BOUNDED.name: Layout(*(path.replace("actor", "actor[0]") for path in BOUNDED)),
}


def part(agent, path):
    return eval(f"agent.{path}", {"agent": agent})


def rewrite(anchor, change):
    """An edit that replaces the one line which starts with `anchor` by `change(line)`, at the same indent."""

    def edit(text):
        lines = list(re.finditer(rf"(?m)^( *)({anchor}.*)$", text))
        assert len(lines) == 1, f"{len(lines)} lines start with {anchor}"
        [line] = lines
        return text[: line.start()] + textwrap.indent(change(line[2]), line[1]) + text[line.end() :]

    return edit


def block(code):
    return textwrap.dedent(code).strip()


def before(anchor, code):
    return rewrite(anchor, lambda line: f"{block(code)}\n{line}")


def after(anchor, code):
    return rewrite(anchor, lambda line: f"{line}\n{block(code)}")


def instead_of(anchor, code):
    return rewrite(anchor, lambda line: block(code))


def also_saved(name, code):
    """Makes `name` by `code`, and adds it to what the run saves and resumes."""
    return rewrite(
        RESTORE, lambda line: f"{block(code)}\n" + line.replace("agent=agent", f"agent=agent, {name}={name}")
    )


def recipe(heading):
    """The edit that docs/runs.md shows under `heading`. A line that starts with @@ separates its places."""
    [diff] = re.findall(rf"(?s)## {heading}\n.*?```diff\n(.*?)```", (ROOT / "docs/runs.md").read_text("utf-8"))

    def edit(text):
        for place in diff.split("@@\n"):
            lines = place.splitlines(keepends=True)
            old, new = ("".join(line[1:] for line in lines if line[0] in signs) for signs in (" -", " +"))
            assert text.count(old) == 1, old
            text = text.replace(old, new)
        return text

    return edit


@cache
def one_file():
    return standalone(ALONE.path)


def edited(script, *edits):
    """`script` with `edits`. Its `agent` is the one that it trained last."""
    text = script.path.read_text("utf-8")
    plumbing = ""
    if script is ALONE:
        plumbing, banner, text = one_file().partition("\n# The algorithm.\n")
        plumbing += banner
    for edit in edits:
        text = edit(text)

    copy = as_script(script, plumbing + text)
    module = copy.module
    copy.quick = script.quick | {"total_timesteps": 24, "eval_episodes": 0}
    if "learning_starts" in script.quick:  # so that DQN and DDPG learn and log in step with a quick PPO run
        copy.quick["learning_starts"] = 0
        module.LOG_STEPS = 24

    class NotingRun(module.Run):
        def restore(self, **parts):
            super().restore(**parts)
            copy.agent = parts["agent"]
            copy.first_weights = {weight: weight.detach().clone() for weight in copy.agent.parameters()}

    module.Run = NotingRun
    return copy


def has_learned(copy, layer):
    """Whether the latest run changed the layer's weights."""
    return any(not weight.equal(copy.first_weights[weight]) for weight in layer.parameters())


def take_logged(run_dir, tag):
    """The values logged under `tag` since the last call."""
    values = scalars(run_dir)[tag]
    for path in run_dir.glob("events.*"):
        path.unlink()
    return values


def loaded_agent(copy, run_dir, **keywords):
    env = copy.make(**keywords)
    return copy.module.load_agent(run_dir, getattr(env, "inner", env))[0]


def loaded_actions(copy, run_dir, count=3, toy=None, **keywords):
    """(obs, action, info) of some first steps that `load` plays. A toy env raises on a forbidden action."""
    env = copy.make(toy, **keywords)
    policy = copy.module.load(run_dir, env)
    env = getattr(env, "inner", env)
    played = []
    for seed in range(count):
        obs, _ = env.reset(seed=seed)
        action = policy(obs, *copy.legal(env))
        played.append((obs, action, env.step(action)[-1]))
    return played
