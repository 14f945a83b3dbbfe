"""That the chaos run would notice what it looks for."""

import json
import multiprocessing
import os
import time

import pytest

from benchmark import chaos


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forbidden_action_is_caught_where_the_run_was_meant_to_fail_anyway(tmp_path):
    keywords = json.dumps({"script": "ppo_mask", "folder": str(tmp_path)})
    process = chaos.start("ppo_mask", tmp_path, "--env-kwargs", keywords, "--mask-source", "none", "--no-cuda")
    with pytest.raises(RuntimeError, match="a forbidden action was sent"):
        chaos.expect_exit(process, tmp_path, 1, seconds=100)


@pytest.mark.parametrize(
    ("steps", "message"), [([5, 15, 10], "not monotonic"), ([5, 10, 10, 15, 20], "twice"), ([], "lost")]
)
def test_a_wrong_episodes_csv_is_caught(steps, message):
    chaos.check_episodes([5, 10, 15], 20, starts=1)
    with pytest.raises(RuntimeError, match=message):
        chaos.check_episodes(steps, 20, starts=1)


def test_a_process_that_outlives_the_run_is_caught(tmp_path):
    def leave_one():
        os.setsid()
        multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,)).start()
        os._exit(0)

    process = multiprocessing.get_context("fork").Process(target=leave_one)
    process.start()
    process.join()
    with pytest.raises(RuntimeError, match="a process is left"):
        chaos.expect_exit(process, tmp_path, 0, seconds=0.1)
