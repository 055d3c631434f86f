"""On PYTHONPATH, this gives Ray the address in HOST_ADDRESS, where it would look up a route to a public resolver."""

import importlib.machinery
import os
import sys


class Finder:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "ray._common.network_utils":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        run = spec.loader.exec_module

        def run_and_change(module):
            run(module)
            module.node_ip_address_from_perspective = lambda *_: os.environ["HOST_ADDRESS"]

        spec.loader.exec_module = run_and_change
        return spec


sys.meta_path.insert(0, Finder)
