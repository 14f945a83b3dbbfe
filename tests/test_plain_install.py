"""The tests' environment has every extra, which would hide an import that a plain install lacks."""

from scripts import ALPHAZERO, EVERY_SCRIPT, IMITATE, ROOT, finish, start

EXTRAS = "moviepy matplotlib pandas tabulate onnx onnxruntime onnxscript submitit wandb_workspaces pygame pyspiel jpype"
PLAIN = f"""
import importlib, sys

sys.modules.update(dict.fromkeys({EXTRAS.split()}))  # importing any of them now fails
for name in sys.argv[1:]:
    importlib.import_module(name)
import ppo_mask
ppo_mask.train(ppo_mask.Args(total_timesteps=1, eval_episodes=1, run_dir="run"))
"""


def test_the_scripts_and_the_doctor_need_no_extra(tmp_path):
    names = [script.name for script in (*EVERY_SCRIPT, ALPHAZERO, IMITATE)]
    names += ["mask_tools.doctor", "mask_tools.play", "mask_tools.record", "mask_tools.standalone"]
    code, output = finish(start(["-c", PLAIN, *names], tmp_path, path=ROOT))
    assert code == 0 and (tmp_path / "run/result.json").exists(), output
