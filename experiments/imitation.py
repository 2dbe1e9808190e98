"""Imitate demonstrations: `python experiments/imitation.py dataset.path=PATH [KEY=VALUE ...]`."""

import sys

from rlplatform.cli import main

if __name__ == "__main__":
    main(["run", "imitation", *sys.argv[1:]])
