"""What `data convert` keeps: `python -m benchmarks.conversion SOURCE [--python PYTHON]`.

It converts N and then 10 N episodes, and compares their peak memory. PYTHON is the interpreter of
another environment, which has `lerobot`. What that reads of the N is compared with the source.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.opens_in_lerobot import read_in_lerobot
from rlplatform.data.config import DatasetConfig
from rlplatform.data.formats.detect import open_dataset
from rlplatform.data.lerobot_names import with_lerobot_names
from rlplatform.data.stats import DatasetStats


def convert(source: str, out: Path, episodes: int, flags: list[str]) -> int:
    """Return the command's peak memory."""
    command = [sys.executable, "-m", "rlplatform", "data", "convert", source, str(out), *flags]
    process = subprocess.Popen([*command, f"dataset.episodes=0-{episodes - 1}"])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    size = sum(file.stat().st_size for file in out.rglob("*") if file.is_file())
    print(f"{episodes} episodes: {size / 1e6:.1f} MB, {usage.ru_utime + usage.ru_stime:.0f} CPU s")
    return usage.ru_maxrss


def compare(read: dict[str, np.ndarray], source: str, episodes: int) -> None:
    config = DatasetConfig(path=source, episodes=f"0-{episodes - 1}")
    with open_dataset(config) as opened:
        dataset = with_lerobot_names(DatasetStats(opened, config))
        chosen = [each for each in dataset.episodes if config.takes(each.index)]
        columns = [each.read() for each in chosen]
        for name in columns[0]:
            values = np.concatenate([each[name] for each in columns])
            same = np.array_equal(read[name].ravel(), values.ravel().astype(read[name].dtype))
            print(f"{name}: {'equal' if same else 'DIFFERENT'}")
        for camera in dataset.cameras:
            ours = np.stack(
                [x for each in chosen for x in list(each.clip(camera).decode())[: each.frames]]
            )
            error = np.abs((255 * read[camera]).round().transpose(0, 2, 3, 1) - ours)
            print(
                f"{camera}: differs by {error.mean():.2f} on average, and {error.max():g} at most"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the command.")
    parser.add_argument("source")
    parser.add_argument("--python")
    parser.add_argument("--episodes", type=int, default=2, metavar="N")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as scratch:
        few, many = (
            convert(arguments.source, Path(scratch, str(times)), times * arguments.episodes, flags)
            for times in (1, 10)
        )
        print(f"ten times the episodes take {many / few:.2f} times the memory")
        if arguments.python:
            read = read_in_lerobot(arguments.python, f"{scratch}/1", scratch)
            compare(read, arguments.source, arguments.episodes)


if __name__ == "__main__":
    main()
