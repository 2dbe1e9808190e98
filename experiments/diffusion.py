"""Train a procedure planner: `python experiments/diffusion.py [KEY=VALUE ...]`."""

import sys

from rlplatform.cli import main

if __name__ == "__main__":
    main(["run", "diffusion", *sys.argv[1:]])
