"""One worker node of a test's cluster: `python -m ...worker_node PORT FOLDER RESOURCES`.

`ray start --address` refuses to stay on loopback, so this does what it would.
"""

import json
import signal
import sys
from pathlib import Path

from ray._private.node import Node
from ray._private.parameter import RayParams


def main(port, scratch, resources):
    Path(scratch).mkdir(exist_ok=True)
    resources = json.loads(resources)
    settings = RayParams(
        gcs_address=f"127.0.0.1:{port}",
        temp_dir=scratch,
        num_cpus=resources.pop("CPU"),
        num_gpus=resources.pop("GPU", 0),
        resources=resources,
        object_store_memory=200_000_000,
        dashboard_agent_listen_port=0,
        min_worker_port=0,
        max_worker_port=0,
    )
    node = Node(settings, head=False, shutdown_at_exit=False, spawn_reaper=False)
    print("joined" if node.node_id else "", flush=True)
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
