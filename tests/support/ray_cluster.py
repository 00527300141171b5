"""A Ray cluster on loopback, with a head node and one worker node."""

import signal

from tests.support.brokers import find_free_port

CLUSTER_SCRIPT = """
import os, signal, sys, tempfile
from ray.cluster_utils import Cluster

signal.signal(signal.SIGTERM, lambda *_: sys.exit())
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
with tempfile.TemporaryDirectory() as directory:  # short enough for the length limit of Unix socket paths
    os.environ["RAY_TMPDIR"] = directory
    cluster, store_size = Cluster(), 80 << 20
    try:
        cluster.add_node(num_cpus=int(sys.argv[1]), object_store_memory=store_size, include_dashboard=False)
        while True:
            node = cluster.add_node(num_cpus=1, object_store_memory=store_size)
            print("listening on", cluster.address, flush=True)
            while not signal.sigtimedwait([signal.SIGUSR1], 1):
                pass
            cluster.remove_node(node, allow_graceful=False)
            print("killed the worker node", flush=True)
            while not signal.sigtimedwait([signal.SIGUSR1], 1):
                pass
    finally:
        cluster.shutdown()
"""


class RayCluster:
    """Every process that connects to `address` needs the environment variables in `env`."""

    def __init__(self, processes, head_cpu_count):
        # These settings keep Ray on loopback. Even with usage statistics disabled, it queries cloud metadata services
        # unless this file exists, and sends one opt-out report to RAY_USAGE_STATS_REPORT_URL.
        (processes.directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        self.env = {
            "HOME": str(processes.directory),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": f"http://127.0.0.1:{find_free_port()}",
        }
        self._processes, self._head_cpu_count = processes, head_cpu_count

    def __enter__(self):
        self._process = self._processes.start("python", "-c", CLUSTER_SCRIPT, self._head_cpu_count, env=self.env)
        try:
            self.address = self._process.wait_for_output(r"listening on (127\.0\.0\.1:\d+)")
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception_info):
        self._process.kill(signal.SIGTERM)

    def kill_worker_node(self):
        self._process.child.send_signal(signal.SIGUSR1)
        self._process.wait_for_output("killed the worker node")

    def restart_worker_node(self):
        self._process.child.send_signal(signal.SIGUSR1)
