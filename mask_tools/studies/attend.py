"""Runs a script and writes its exit code into a file, so that the outcome is known even if the study was killed.

python attend.py FILE SCRIPT FLAGS...
"""

import signal
import subprocess
import sys
from pathlib import Path


def attend(outcome: Path, words: list[str]) -> int:
    process = subprocess.Popen([sys.executable, *words])

    def stop(signum: int, _frame: object) -> None:
        """Writes nothing: whatever the script exits with, it did not get to its end."""
        process.terminate()
        sys.exit(128 + signum)

    signal.signal(signal.SIGTERM, stop)
    try:
        code = process.wait()
    finally:
        process.wait()
    outcome.write_text(str(code))
    return code if code >= 0 else 128 - code


if __name__ == "__main__":
    sys.exit(attend(Path(sys.argv[1]), sys.argv[2:]))
