"""The job shop as a batched env, and its files. `python -m envs.schedules` turns a run's best episode into a plan."""

from envs.job_shop.files import Instance, read_instance
from envs.job_shop.shop import JobShop

__all__ = ["Instance", "JobShop", "read_instance"]
