"""`jtcoll run` and `init_from_jax` on two hosts."""

import socket
import subprocess
import sys

import cluster
from absl.testing import absltest

PROGRAM = """
import os, torch, jtcoll
import torch.distributed as dist
from jax.experimental import multihost_utils

group = jtcoll.init_from_jax(timeout=60)
ours, torchs = jtcoll.all_reduce(torch.tensor(1)), torch.tensor(1)
dist.all_reduce(torchs, group=dist.new_group(backend="gloo"))
jaxs = multihost_utils.process_allgather(1).sum()
print("sums", int(ours), int(torchs), int(jaxs), "of", group.local_size, os.environ["MASTER_ADDR"])
"""


class StartOnHostsTest(absltest.TestCase):
    def test_the_first_hosts_name_may_resolve_to_its_loopback(self):
        if reason := cluster.obstacle():
            self.skipTest(reason)
        hosts = self.enter_context(cluster.Cluster(2))
        program = self.create_tempfile("program.py", PROGRAM).full_path
        nodes = []
        for host, master in enumerate([socket.gethostname(), hosts.address(0)]):
            command = [
                *hosts.command(host),
                *(sys.executable, "-m", "jtcoll", "run", "-n", "1", "--nnodes", "2"),
                *("--node-rank", str(host), "--master-addr", master, "--master-port", "5000"),
                program,
            ]
            node = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            nodes.append(self.enter_context(node))
            self.addCleanup(node.kill)
        for rank, node in enumerate(nodes):
            output, _ = node.communicate(timeout=180)
            self.assertEqual(node.returncode, 0, output)
            self.assertIn(f"[rank{rank}]: sums 2 2 2 of 1 {hosts.address(0)}\n", output)


if __name__ == "__main__":
    absltest.main()
