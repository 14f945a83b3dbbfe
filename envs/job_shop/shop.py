"""Many job shops at once. Each job visits machines in its own order, and the last job should finish early.

An action is the job whose next operation is scheduled, as early as it can be. Only jobs that wait for the machine
which can start first are legal, and only if they leave it idle for no more than `patience` times the time until some
operation could finish. Where one job is legal, the env schedules it without asking.

The reward is minus the rise of a lower bound on the makespan, so a return is the first bound less the makespan.
`info["makespan"]` has the makespan at an episode's last step. docs/ppo_per_action.md is the manual.
"""

from typing import Any

import gymnasium as gym
import numpy as np

from envs.job_shop.files import Instance, read_instance

# A job's row. Times are in mean durations, and a slack is the lead over the bound. A finished job's row is zero.
FEATURES = (
    "unfinished",
    "duration",  # of its next operation
    "delay",  # of that operation's start, after the earliest of all
    "idle",  # the time that its machine would wait for it
    "job slack",
    "job slack share",  # of the time from now to the bound
    "job work",  # that is left, as a share of the largest
    "machine slack",
    "machine slack share",
    "machine work",
    "progress",  # of the job
    "queue",  # the work that waits for its machine
    "next duration",  # of the operation after that one
    "next wait",  # for that operation's machine
    "next slack share",
    "next queue",
    "route slack share",  # the mean over its later machines, the nearer weighing more
    "shop progress",
)
LOOK_AHEAD = np.array([0.4, 0.3, 0.2, 0.1])  # those weights


class JobShop(gym.vector.VectorEnv):
    """Each episode is a new random instance of `jobs` by `machines`, or else always the one in `file`."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        jobs: int = 10,
        machines: int = 10,
        file: str | None = None,
        index: int | None = None,
        patience: float = 0.7,
        instance: Instance | None = None,
    ) -> None:
        if min(jobs, machines) < 1 or not 0 <= patience <= 1:
            raise ValueError(f"need jobs and machines from 1, and patience from 0 to 1: {jobs}, {machines}, {patience}")
        self.instance = read_instance(file, index) if file else instance
        self.operations = machines  # of the longest job
        if self.instance:
            jobs, self.operations = self.instance.machines.shape
            machines = int(self.instance.machines.max()) + 1
        self.num_envs = num_envs
        self.patience = patience
        rows = gym.spaces.Box(-np.inf, np.inf, (jobs, len(FEATURES)))
        self.single_observation_space = gym.spaces.Dict(rows=rows, action_mask=gym.spaces.MultiBinary(jobs))
        self.single_action_space = gym.spaces.Discrete(jobs)
        self.observation_space = gym.vector.utils.batch_space(self.single_observation_space, num_envs)
        self.action_space = gym.vector.utils.batch_space(self.single_action_space, num_envs)

        # Past a job's end come operations of no duration on machine -1, a spare one, so that looking ahead is safe.
        padded = (num_envs, jobs, self.operations + len(LOOK_AHEAD) + 1)
        self.routes = np.full(padded, -1)
        self.durations = np.zeros(padded)
        self.starts = np.zeros((num_envs, jobs, self.operations))  # the schedule so far
        self.position = np.zeros((num_envs, jobs), np.int64)  # of each job's next operation
        self.machine = np.zeros((num_envs, jobs), np.int64)  # of that operation, like the next two
        self.duration = np.zeros((num_envs, jobs))
        self.start = np.zeros((num_envs, jobs))  # the earliest, and infinity for a finished job
        self.legal = np.zeros((num_envs, jobs), bool)
        self.job_ready = np.zeros((num_envs, jobs))
        self.job_work = np.zeros((num_envs, jobs))  # that is left
        self.machine_ready = np.zeros((num_envs, machines + 1))
        self.machine_work = np.zeros((num_envs, machines + 1))
        self.total_work = np.ones(num_envs)
        self.lengths = np.ones((num_envs, jobs), np.int64)

    def deal(self, shops: np.ndarray) -> None:
        shape = (len(shops), *self.starts.shape[1:])
        if self.instance:
            routes = np.broadcast_to(self.instance.machines, shape)
            durations = np.broadcast_to(self.instance.durations, shape)
        else:  # as Taillard (1993) draws his
            routes = self.np_random.random(shape).argsort(-1)
            durations = self.np_random.integers(1, 100, shape)
        self.routes[shops, :, : self.operations] = routes
        self.durations[shops, :, : self.operations] = durations
        self.lengths[shops] = (routes >= 0).sum(-1)
        self.machine[shops] = routes[..., 0]
        self.duration[shops] = durations[..., 0]
        self.job_work[shops] = durations.sum(-1)
        self.total_work[shops] = np.maximum(durations.sum((1, 2)), 1e-9)
        for array in self.position, self.starts, self.job_ready, self.machine_ready, self.machine_work:
            array[shops] = 0
        np.add.at(self.machine_work, (shops[:, None, None], routes), durations)
        self.find_legal(shops)

    def find_legal(self, shops: np.ndarray) -> None:
        machine = self.machine[shops]
        start = np.maximum(self.job_ready[shops], self.machine_ready[shops[:, None], machine])
        start[machine < 0] = np.inf
        first_start = start.min(1, keepdims=True)
        first_end = (start + self.duration[shops]).min(1, keepdims=True)
        first_machine = np.take_along_axis(machine, start.argmin(1, keepdims=True), 1)
        with np.errstate(invalid="ignore"):  # a finished shop's infinities make NaN, so that nothing is legal
            soon = start <= first_start + self.patience * (first_end - first_start)
        self.start[shops] = start
        self.legal[shops] = soon & (machine == first_machine)

    def schedule(self, shops: np.ndarray, jobs: np.ndarray) -> None:
        machines = self.machine[shops, jobs]
        start = self.start[shops, jobs]
        duration = self.duration[shops, jobs]
        position = self.position[shops, jobs]
        self.starts[shops, jobs, position] = start
        self.job_ready[shops, jobs] = start + duration
        self.machine_ready[shops, machines] = start + duration
        self.job_work[shops, jobs] -= duration
        self.machine_work[shops, machines] -= duration
        self.position[shops, jobs] = position + 1
        self.machine[shops, jobs] = self.routes[shops, jobs, position + 1]
        self.duration[shops, jobs] = self.durations[shops, jobs, position + 1]
        self.find_legal(shops)

    def observe(self) -> dict[str, np.ndarray]:
        """Also sets `bound`: no job or machine can finish before its work is done."""
        unfinished = self.machine >= 0
        start = np.where(unfinished, self.start, self.job_ready)
        now = np.where(unfinished.any(1), self.start.min(1), 0)[:, None]
        job_end = start + self.job_work
        machine_end = np.maximum(self.machine_ready, now) + self.machine_work
        self.bound = np.maximum(job_end.max(1), machine_end.max(1))

        unit = (self.total_work / self.lengths.sum(1))[:, None]
        horizon = self.bound[:, None] - now + unit
        job_slack = self.bound[:, None] - job_end
        machine_slack = self.bound[:, None] - machine_end
        shops = np.arange(self.num_envs)[:, None]
        jobs = np.arange(self.position.shape[1])
        queue = np.zeros_like(machine_end)
        np.add.at(queue, (shops, self.machine), self.duration)
        later = [self.routes[shops, jobs, self.position + 1 + step] for step in range(len(LOOK_AHEAD))]
        route_slack = sum(weight * machine_slack[shops, machine] for weight, machine in zip(LOOK_AHEAD, later))
        own = (shops, self.machine)
        following = (shops, later[0])
        columns = [
            unfinished,
            self.duration / unit,
            (start - now) / unit,
            (start - np.maximum(self.machine_ready[own], now)) / unit,
            np.log1p(job_slack / unit),
            job_slack / horizon,
            self.job_work / (self.job_work.max(1, keepdims=True) + unit),
            np.log1p(machine_slack[own] / unit),
            machine_slack[own] / horizon,
            self.machine_work[own] / (self.machine_work.max(1, keepdims=True) + unit),
            self.position / self.lengths,
            np.log1p(queue[own] / unit),
            self.durations[shops, jobs, self.position + 1] / unit,
            np.clip((self.machine_ready[following] - start - self.duration) / unit, -3, 3),
            machine_slack[following] / horizon,
            np.log1p(queue[following] / unit),
            route_slack / horizon,
            np.broadcast_to(1 - self.job_work.sum(1, keepdims=True) / self.total_work[:, None], start.shape),
        ]
        rows = np.stack(columns, -1, dtype=np.float32) * unfinished[..., None]
        return {"rows": rows, "action_mask": self.legal.copy()}

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.deal(np.arange(self.num_envs))
        return self.observe(), {}

    def step(self, actions: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        finished = ~self.legal.any(1)
        shops = np.flatnonzero(~finished)
        jobs = np.asarray(actions)[shops]
        if (jobs < 0).any() or not self.legal[shops, jobs].all():
            raise ValueError(f"the mask forbids one of the jobs {jobs}")
        while len(shops) > 0:
            self.schedule(shops, jobs)
            shops = shops[self.legal[shops].sum(1) == 1]
            jobs = self.legal[shops].argmax(1)
        if finished.any():
            self.deal(np.flatnonzero(finished))
        bound_before = self.bound
        obs = self.observe()
        reward = np.where(finished, 0.0, bound_before - self.bound)
        terminated = self.legal.sum(1) == 0
        info = {"makespan": self.job_ready.max(1), "_makespan": terminated}
        return obs, reward, terminated, np.zeros(self.num_envs, bool), info
