"""Starts a local Ray, and prints what the plugin does in a worker with its variables or none."""

import json
import os
import sys

import ray


@ray.remote
class Worker:
    def describe(self):
        plugin = sys.modules.get("mcore_fixes")
        return plugin and {
            "disabled": [i for i, each in plugin.status().items() if each["state"] == "disabled"],
            "is_recording": "mcore_fixes.record.wrappers" in sys.modules,
        }


def describe(**options):
    return ray.get(Worker.options(**options).remote().describe.remote())


if __name__ == "__main__":
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1")
    found = [describe(), describe(runtime_env={"env_vars": json.loads(sys.argv[1])})]
    ray.shutdown()
    print(json.dumps(found))
