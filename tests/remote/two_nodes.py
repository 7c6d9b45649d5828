"""Trains on a two-node Ray cluster and kills one node. Only `test_cluster` runs this, in a closed network."""

import asyncio
import os
import socket
import sys
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

import asyncrl
from tests import toys
from tests.conftest import FOREVER, is_running, logged, next_event, small, until

assert [name for _, name in socket.if_nameindex() if psutil.net_if_stats()[name].isup] == ["lo"]
assert (Path.home() / "ray_bootstrap_config.yaml").exists()
# With room for one runner on each node, the node that is killed is sure to have one.
NODE = {"num_cpus": 1, "node_ip_address": "127.0.0.1", "object_store_memory": 100 << 20}


async def main(cluster, worker, ledger):
    def created_runners():
        return {
            (entry["context"]["worker_index"], entry["context"]["recreated_worker"])
            for entry in toys.read_ledger(ledger, "create")
        }

    faults = [{"kind": "segfault", "at_call": 9, "slots": [0], "lives": 1}]
    runners = {"placement": "ray", "num_env_runners": 2}
    config = small(
        toys.faulty, env_config={"ledger": ledger, "faults": faults}, runners=runners, stop=FOREVER
    )
    async with asyncrl.open_trainer(config) as trainer:
        assert (await next_event(trainer, "env_fault")).kind == "crash"
        await next_event(trainer, "progress", lambda event: event.healthy_envs == 4)
        cluster.add_node(**NODE)  # a spare, for the restart
        await asyncio.to_thread(cluster.remove_node, worker, allow_graceful=False)
        restart = await next_event(trainer, "runner_restart")
        assert "lost" in restart.message
        await until(lambda: (restart.worker_index, True) in created_runners())
        version = trainer.policy.version
        await next_event(
            trainer, "progress", lambda e: e.healthy_envs == 4 and e.runner_restarts and e.updates > version
        )
    assert len(logged("runner_restart")) == 1
    assert not ray.is_initialized()
    for event in logged("progress"):
        assert event["env_steps"] - 64 * event["updates"] <= 2 * 64
    assert {event["episode_return"] for event in logged("progress")} - {None} == {3}
    await until(lambda: not any(is_running(entry["pid"]) for entry in toys.read_ledger(ledger, "create")))


if __name__ == "__main__":
    health = {"health_check_period_ms": 1000, "health_check_failure_threshold": 5}
    cluster = Cluster(True, head_node_args={**NODE, "include_dashboard": False, "_system_config": health})
    try:
        worker = cluster.add_node(**NODE)
        os.environ["RAY_ADDRESS"] = cluster.address
        asyncio.run(main(cluster, worker, sys.argv[1]))
    finally:
        cluster.shutdown()
