import gc
import os

from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", SDL_VIDEODRIVER="dummy")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")
os.fsync = lambda _: None  # no test can cut the power, and thousands of small runs would wait for the disk
gc.disable()  # until the imports are done


def pytest_collection_finish():
    """Spares the garbage collector the millions of objects that the imports have made."""
    gc.freeze()
    gc.enable()
    gc.set_threshold(20_000)
