"""Train a classifier: `python experiments/classifier.py dataset.path=PATH [KEY=VALUE ...]`."""

import sys

from rlplatform.cli import main

if __name__ == "__main__":
    main(["run", "classifier", *sys.argv[1:]])
