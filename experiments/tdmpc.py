"""Train TD-MPC: `python experiments/tdmpc.py [KEY=VALUE ...]`.

With no arguments this is the demo. `preset=NAME` starts from another preset.
"""

import sys

from rlplatform.cli import main

if __name__ == "__main__":
    main(["run", "tdmpc-pendulum", *sys.argv[1:]])
