"""Runs as the first process of new network and PID namespaces, so that all ends with it.

It makes a second host, starts a Ray node on each, and partitions them under a running graph.
"""

import os
import subprocess
import sys
from pathlib import Path

os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=os.urandom(16).hex())
os.environ["CGRAPH_LINK_TIMEOUT"] = "2"

import psutil
import ray

import cgraph
from tests.support import Worker, at, compiled, footprint, inside, wait_until

HERE, THERE = "10.77.0.1", "10.77.0.2"


def make_other_host():
    host = subprocess.Popen(["unshare", "--net", "sleep", "600"])
    wait_until(lambda: os.readlink(f"/proc/{host.pid}/ns/net") != os.readlink("/proc/self/ns/net"))
    enter = ["nsenter", f"--net=/proc/{host.pid}/ns/net"]
    subprocess.check_call(f"ip link add here type veth peer there netns {host.pid}".split())
    for prefix, name, address in (([], "here", HERE), (enter, "there", THERE)):
        for command in (
            "link set lo up",
            f"addr add {address}/24 dev {name}",
            f"link set {name} up",
        ):
            subprocess.check_call([*prefix, "ip", *command.split()])
    return enter


def start_nodes(enter):
    start = [str(Path(sys.executable).with_name("ray")), "start", "--num-cpus=0"]
    head = "--head", "--port=6379", "--include-dashboard=false", '--resources={"here": 1}'
    subprocess.check_call([*start, *head, f"--node-ip-address={HERE}"])
    worker = f"--address={HERE}:6379", '--resources={"there": 1}'
    several = "env", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=1"  # these hosts have no other route
    subprocess.check_call([*enter, *several, *start, *worker, f"--node-ip-address={THERE}"])
    ray.init(f"{HERE}:6379", _node_ip_address=HERE)


def listens_on():
    from cgraph.runtime.worker import agent

    port = agent.Agents.get().all[-1].service.address.port
    return {c.laddr.ip for c in psutil.Process().net_connections() if c.laddr.port == port}


if __name__ == "__main__":
    start_nodes(make_other_host())
    far, near = (Worker.options(**at(node)).remote() for node in ("there", "here"))
    graph = compiled(lambda inp: near.echo.bind(far.echo.bind(inp)))
    for value in (b"", os.urandom(10 << 20)):
        assert graph.execute(value).get() == value
    print(
        "listens on", inside(far, listens_on), "with TLS:", "cgraph-tls" in inside(far, footprint)
    )
    subprocess.check_call(
        [
            "nsenter",
            "--target",
            str(ray.get(far.pid.remote())),
            "--net",
            "ip",
            "link",
            "set",
            "there",
            "down",
        ]
    )
    try:
        graph.execute(1).get(timeout=30)
    except cgraph.GetTimeoutError:
        raise
    except cgraph.RayChannelError as error:
        print("partition noticed:", error)
    sys.stdout.flush()
    os._exit(0)
