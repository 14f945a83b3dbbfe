import gc
import os
from gc import freeze

from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy")
os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # each worker has one core
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
os.fsync = lambda _: None  # no test can cut the power, and thousands of small runs would wait for the disk
gc.disable()  # until the imports are done


def pytest_collection_finish():
    """Spares the garbage collector the millions of objects that the imports have made."""
    freeze()
    gc.freeze = gc.unfreeze = lambda: None  # or the end of each run would hand them all back
    gc.enable()
    gc.set_threshold(20_000)


def pytest_runtest_logfinish():
    """Likewise for what a test has imported or cached."""
    gc.collect()
    freeze()
