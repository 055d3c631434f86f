"""A worker node for the cluster at the given address, made as `ray.cluster_utils` makes one.

`ray start --address` does not work with the setting that keeps Ray on loopback.
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": None}
    sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 2**28}
    where = {"gcs_address": sys.argv[1], "node_ip_address": "127.0.0.1"}
    node = Node(RayParams(**where, **ports, **sizes, include_log_monitor=False), head=False, spawn_reaper=False)
    print("the node has started")
    signal.pause()
