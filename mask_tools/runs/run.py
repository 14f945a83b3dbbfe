"""Opens a run's folder and envs for a script's `train`, and keeps its logs and checkpoints."""

import gc
import json
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from types import TracebackType
from typing import Any, Generic, Self

import torch

from mask_tools.errors import Diverged, IllegalAction, InputError, WriteError
from mask_tools.evaluating.best_of import evaluate_best_of, require_same_problems
from mask_tools.evaluating.evaluation import Evaluation, Evaluator
from mask_tools.evaluating.opponent import Opponent
from mask_tools.evaluating.probes import Probes, require_same_actions
from mask_tools.files import write_file
from mask_tools.runs.args import Args, ItemArgs, SearchArgs
from mask_tools.runs.best import rank_to_beat
from mask_tools.runs.checkpoints import Checkpoint, load_part, load_what_matches, write_checkpoint
from mask_tools.runs.flags import env_flags, script_path, settings
from mask_tools.runs.folder import checkpoint_to_resume, checkpoint_to_start_from, new_folder, only_writer
from mask_tools.runs.limits import checked
from mask_tools.runs.logs import Logs
from mask_tools.runs.metrics import Metrics
from mask_tools.runs.migrations import FORMAT_VERSION
from mask_tools.runs.origin import keep_script, record_origin
from mask_tools.runs.signals import StopSignals
from mask_tools.runs.spaces import same_spaces, stored_form
from mask_tools.runs.tracking import Tracker
from mask_tools.searching.fairness import require_searchable_run
from mask_tools.stepping.envs import Envs


class Run(Generic[Args]):
    """A context manager for one run: `restore`, then `log` after each update while `should_train`, then `finish`.

    However the block ends, the run is saved and its envs are closed. `envs` are the training envs, `device` is where
    their tensors are, and `dir` is the run's folder. `args` holds the flags that count: on a resume, those that shape
    the network are the stored ones.

    An `ablation` may send actions that the mask forbids. With `needs_next_mask`, a time limit must show the mask of the
    state that it cuts off.
    """

    def __init__(self, args: Args, ablation: bool = False, needs_next_mask: bool = False) -> None:
        self.args = args = checked(args)
        if "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(1)  # small networks run slower on more
        torch.backends.cudnn.deterministic = args.torch_deterministic
        with ExitStack() as stack:  # which closes what is open, should any of this fail
            self.dir = self._open_folder(stack)
            self.resumed = checkpoint_to_resume(args, self.dir)
            self.source = self.resumed or checkpoint_to_start_from(args)
            self._take_stored_flags()
            self.step: int = self.resumed["global_step"] if self.resumed else 0  # at the last `log`
            # Both fork before CUDA is touched, as they must.
            self.eval_envs = Envs(args, 0, stack, ablation) if args.eval_every and not args.eval_only else None
            self.envs = Envs(args, self.step, stack, ablation, needs_next_mask, records=not args.eval_only)
            self.device = torch.device("cuda" if args.cuda and torch.cuda.is_available() else "cpu")
            for envs in filter(None, [self.eval_envs, self.envs]):
                envs.move_to(self.device)
            if isinstance(args, ItemArgs) and args.eval_best_of:
                require_same_problems(self.envs)
            if isinstance(args, SearchArgs):
                require_searchable_run(self.envs)
            opponent = Opponent(name, self.envs) if (name := getattr(args, "eval_opponent", None)) else None
            print(f"{args.env_id} at step {self.step}: {self.envs.form.describe()}")
            self.signals = StopSignals(stack)
            self.stack = stack.pop_all()
        self.parts: dict[str, Any] = {}  # what is saved, by name
        self.training = False
        self.has_learned = False  # since this start
        self.tracker: Tracker | None = None
        self.probes = Probes()
        self.saved_step = self.evaluated_step = self.step
        earlier = self.resumed or {}
        self.evaluator = Evaluator(args, earlier.get("extreme_returns", []), opponent)
        self.seconds: float = earlier.get("seconds", 0.0)
        self.wandb_id: str | None = earlier.get("wandb_id")
        self.reported_before: int = 0 if args.eval_only else earlier.get("illegal_actions_reported", 0)
        self.reported_at_log = 0
        # How `load` plays, until an evaluation has chosen. A game may hide information, which calls for mixing.
        self.greedy: bool = earlier.get("greedy", self.envs.num_players == 1) and not args.eval_sample
        self.needs_seat: bool = earlier.get("needs_seat", False)

    def _open_folder(self, stack: ExitStack) -> Path:
        is_ours = not (self.args.run_dir and Path(self.args.run_dir).exists())
        folder = Path(self.args.run_dir or new_folder(self.args))
        self.args.run_dir = str(folder)
        if not self.args.eval_only:
            stack.enter_context(only_writer(folder, is_ours))
        return folder

    def _take_stored_flags(self) -> None:
        if self.source:
            stored = vars(type(self.args)()) | self.source["args"]  # a flag that it lacks had its default
            kept = [*self.args.network_flags, *(["init_from"] if self.resumed else [])]
            vars(self.args).update({name: stored[name] for name in kept if name in vars(self.args)})

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.stack.__exit__(kind, error, trace)

    def restore(self, **parts: Any) -> None:
        """Names what is saved, and loads it if there is a checkpoint. Each part has a `state_dict`; one is `agent`.

        Only then, with all accepted, is the folder written to.
        """
        self.parts = parts
        self.agent = parts["agent"]
        if self.resumed:
            self._load(self.resumed)
        elif self.source:
            load_what_matches(self.agent, self.source)
            is_clone = "student" in self.source["args"] and self.source["args"]["env_id"] == self.args.env_id
            if is_clone and "reward_scale" in parts:  # the unit of the values that its critic has learned
                load_part(parts["reward_scale"], self.source["state"]["reward_scale"], self.source)
        stored_parts = self.resumed["state"] if self.resumed else ["agent"]
        for name, part in parts.items():
            if self.source and name not in stored_parts and isinstance(part, type(self.agent)):
                part.load_state_dict(self.agent.state_dict())  # such as a target network
        self.resumed = self.source = None  # which frees their tensors
        if not self.args.eval_only:
            self._start_training()
        self.stack.push(self._on_exit)

    def _load(self, checkpoint: Checkpoint) -> None:
        for name, state in checkpoint["state"].items():
            if name not in self.parts:
                raise InputError(f"the checkpoint was trained on other spaces or by an edited script: it has a {name}")
            if name == "agent" or not self.args.eval_only:
                load_part(self.parts[name], state, checkpoint)
        if same_spaces(checkpoint["spaces"], self.envs.form):
            require_same_actions(self.agent, self.envs.form, checkpoint["probes"])

    def _start_training(self) -> None:
        self.best_rank = rank_to_beat(self.dir, self.args, self.step)
        if self.args.track:  # first, so that a failed login leaves the folder free
            self.tracker = Tracker(self.args, self.dir, self.wandb_id)
            self.stack.push(self.tracker.close)
            self.wandb_id = self.tracker.run.id
            self.tracker.catch_up(self.step)
        with suppress(FileNotFoundError):
            (self.dir / "result.json").replace(self.dir / "result-before-resume.json")
        record_origin(self.dir, script_path(self.args), sys.argv, step=self.step, flags=settings(self.args))
        if student := getattr(self.args, "script", None):
            keep_script(self.dir, Path(student.__file__).read_bytes(), "student")
        self.logs = Logs(self.args, self.dir, self.step, self.tracker, self.stack)
        self.probes.add(self.envs)
        if self.eval_envs:
            self.evaluator.take_snapshot(self.agent, self.eval_envs)
        for part in self.parts.values():
            if isinstance(part, torch.optim.Optimizer):
                part.register_step_post_hook(self._note_update)
        gc.freeze()  # or Python's collector would go through all of torch's objects again and again
        self.stack.callback(gc.unfreeze)
        self.training = True
        self.logged_at = time.monotonic()
        self.save_at = time.monotonic() + self.args.checkpoint_seconds

    def _note_update(self, *_: object) -> None:
        self.has_learned = True

    def should_train(self) -> bool:
        """False once --total-timesteps is reached or a signal has asked the run to stop, and under --eval-only."""
        return self.training and not self.signals.signum and self.envs.global_step < self.args.total_timesteps

    def log(self, metrics: Metrics) -> None:
        """Logs `metrics`, by TensorBoard tag, and the episodes that have ended. Evaluates and saves if that is due."""
        self._require_finite_weights()
        self.has_learned = True
        self._write_progress(metrics)
        self.probes.add(self.envs)
        every = self.args.eval_every
        if self.eval_envs and self.step // every > self.evaluated_step // every and not self.signals.signum:
            self._log_evaluation(self._evaluate(self.eval_envs, during_training=True))
        if time.monotonic() >= self.save_at:
            self.save()

    def _write_progress(self, metrics: Metrics) -> None:
        self.step = self.envs.global_step
        self.seconds += time.monotonic() - self.logged_at
        self.logged_at = time.monotonic()
        metrics = metrics | {"masks/illegal_actions_reported": self._reported() - self.reported_at_log}
        self.reported_at_log = self._reported()
        self.logs.progress(metrics, self.envs.episodes, self.step, self.step / max(self.seconds, 1e-9))
        self.evaluator.note(self.envs.episodes)
        self.envs.episodes = []

    def _reported(self) -> int:
        """The illegal actions that envs have reported since this start."""
        return self.envs.reported + (self.eval_envs.reported if self.eval_envs else 0)

    def _evaluate(self, envs: Envs, during_training: bool = False) -> Evaluation:
        evaluation = self.evaluator(self.agent, envs, during_training)
        if self.args.eval_episodes:
            self.greedy, self.needs_seat = evaluation.greedy, evaluation.needs_seat
        return evaluation

    def _log_evaluation(self, evaluation: Evaluation) -> None:
        """Also keeps the best policy so far as best.pt, if --eval-every is given."""
        tags = {key.replace("eval_", "eval/"): value for key, value in evaluation.scores.items()}
        self.logs.scalars(tags | {"eval/episodic_return": evaluation.scores["eval_return_mean"]}, self.step)
        if self.args.eval_every and self.args.save_model and evaluation.rank >= self.best_rank:  # of equals, the later
            self.best_rank = evaluation.rank
            best = self._checkpoint(["agent"]) | evaluation.scores | {"rank": evaluation.rank}
            write_checkpoint(self.dir / "best.pt", best)
        self.evaluated_step = self.step
        self.logged_at = time.monotonic()  # evaluating is no training time

    def _require_finite_weights(self) -> None:
        if not torch.stack([weight.sum() for weight in self.agent.parameters()]).isfinite().all():
            raise Diverged("the network has diverged to NaN or infinity: lower --learning-rate")

    def _checkpoint(self, parts: Iterable[str]) -> Checkpoint:
        self._require_finite_weights()  # a diverged network must not replace the last good one
        return {
            "format_version": FORMAT_VERSION,
            "script": self.args.algorithm,
            "args": settings(self.args),
            "network_flags": list(self.args.network_flags),
            "source": self.envs.form.source,
            "spaces": stored_form(self.envs.form),
            "num_players": self.envs.num_players,
            "greedy": self.greedy,
            "needs_seat": self.needs_seat,
            "extreme_returns": self.evaluator.extremes,
            "probes": self.probes.answered_by(self.agent, self.envs.form),
            "global_step": self.step,
            "seconds": self.seconds,
            "wandb_id": self.wandb_id,
            "illegal_actions_reported": self.reported_before + self._reported(),
            "state": {name: self.parts[name].state_dict() for name in parts},
        }

    def save(self) -> None:
        """Writes checkpoint.pt now, unless --no-save-model is given."""
        if not self.args.save_model:
            return
        if self.signals.signum:
            self.signals.timer.cancel()  # a large checkpoint may take longer
        began = time.monotonic()
        self.logs.writer.flush()  # so that the charts reach as far as the checkpoint
        write_checkpoint(self.dir / "checkpoint.pt", self._checkpoint(self.parts))
        self.saved_step = self.step
        took = time.monotonic() - began
        self.save_at = time.monotonic() + max(self.args.checkpoint_seconds, 10 * took)  # so most time goes to training

    def finish(self, more_scores: Callable[[], dict[str, Any]] = dict) -> dict[str, Any]:
        """Saves, evaluates `agent.act` on new envs, and returns what result.json holds, with `more_scores()`."""
        trained = self.training
        if trained:
            self.save()
            self.logs.bar.close()
        self.training = False
        self.signals.timer.interval = 0  # with no update left to wait for, a signal now interrupts at once
        if self.signals.signum:
            raise KeyboardInterrupt

        saved_style = self.greedy, self.needs_seat
        evaluation = self._evaluate(self.envs)
        if trained and saved_style != (self.greedy, self.needs_seat):
            self.save()
        result = {"global_step": self.step, "sps": self.step / self.seconds if self.step else 0.0} | evaluation.scores
        if isinstance(self.args, ItemArgs) and self.args.eval_best_of:
            result |= evaluate_best_of(self.agent, self.evaluator.arena(self.envs), self.args.eval_best_of)
        else:
            with suppress(OSError):  # those were another evaluation's. A folder that is read-only is reported below
                (self.dir / "best_episodes.json").unlink()
        result |= more_scores()
        result |= {"illegal_actions_reported": self.reported_before + self._reported(), "run_dir": str(self.dir)}
        for key, value in result.items():
            print(f"{key}: {value:.6g}" if isinstance(value, float) else f"{key}: {value}")
        write_file(self.dir / ("result.json" if trained else "eval.json"), json.dumps(result, indent=2))
        self.envs.close()  # which finishes the last video
        if trained and self.args.eval_episodes:
            self._log_evaluation(evaluation)
        if self.tracker:
            self.logs.writer.flush()
            self.tracker.upload(self._checkpoint(["agent"]) if self.args.save_model else None)
        return result

    def _on_exit(self, _kind: object, error: BaseException | None, _trace: TracebackType | None) -> None:
        """However the run ends, saves what it has learned and says how to go on."""
        self.signals.timer.cancel()
        if error and self.training and not isinstance(error, Diverged | WriteError):
            self._require_finite_weights()  # if they are not, that is the cause
            if self.has_learned or isinstance(error, IllegalAction):
                self._write_progress({})
                self.save()
        command = shlex.join(["python", script_path(self.args), "--resume", "--run-dir", str(self.dir)])
        advice = f"stopped at step {self.saved_step}; go on with: {command} {env_flags(vars(self.args))}"
        if self.evaluator.opponent:
            advice += f" --eval-opponent {shlex.quote(self.evaluator.opponent.name)}"
        if not (self.dir / "checkpoint.pt").exists():
            advice = "stopped with no model saved"
        if self.signals.signum:
            with suppress(OSError):  # after SIGHUP there is no terminal
                print(f"{error or ''}\n{advice}".strip())
            raise SystemExit(128 + self.signals.signum)
        if error and not self.args.eval_only:
            error.add_note(advice)
