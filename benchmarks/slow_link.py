"""Bytes and times of an all-reduce of bfloat16 gradients between two hosts, which are network namespaces here.

python benchmarks/slow_link.py [RATE ...]    # rates as `tc` spells them, such as 1gbit

It needs iproute2, and root or user namespaces. The link exists only in namespaces that end with the run.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ELEMENTS = 25 << 19  # DDP's default bucket


def shell(command: str) -> None:
    subprocess.run(command.split(), check=True)


def bytes_sent(device: str) -> int:
    [line] = [line for line in Path("/proc/net/dev").read_text().splitlines() if line.strip().startswith(device)]
    return int(line.partition(":")[2].split()[8])


def run_rank(rank: int, store: str, rates: list[str]) -> None:
    device = os.environ["GLOO_SOCKET_IFNAME"] = f"link{rank}"
    shell(f"ip address add 192.0.2.{rank + 1}/24 dev {device}")
    shell(f"ip link set {device} up")

    import torch
    import torch.distributed as dist
    from collectives import race_together
    from timing import report

    import nybble.distributed as nd

    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    x = torch.randn(ELEMENTS).bfloat16()
    out = torch.empty_like(x)
    contenders = {"Gloo": lambda: dist.all_reduce(out)}
    for scheme in (None, "mxfp8", "nvfp4"):
        contenders[str(scheme)] = lambda scheme=scheme: nd.all_reduce(x, scheme, op="avg", out=out)
    sent = {}
    for name, work in contenders.items():
        before = bytes_sent(device)
        work()
        dist.barrier()
        sent[name] = bytes_sent(device) - before
    columns = {}
    for rate in rates:
        shell(f"tc qdisc replace dev {device} root tbf rate {rate} burst 128kb latency 50ms")
        columns[rate] = race_together(contenders, calls=1, rounds=3)
    rows = [
        [name, f"{sent[name] / 1e6:.2f} ({sent[name] / sent['Gloo']:.3f}x)"]
        + [f"{seconds[name] * 1e3:.1f} ({seconds[name] / seconds['Gloo']:.2f}x)" for seconds in columns.values()]
        for name in contenders
    ]
    if rank == 0:
        report(f"{ELEMENTS} bfloat16", ["", "MB sent", *(f"ms at {rate}" for rate in rates)], rows)
    dist.destroy_process_group()


def first_host(rates: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = ["unshare", "--net", sys.executable, __file__, "--second", f"{folder}/store", *rates]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as second:
            while os.readlink(f"/proc/{second.pid}/ns/net") == os.readlink("/proc/self/ns/net"):
                time.sleep(0.01)
            shell(f"ip link add link0 type veth peer name link1 netns {second.pid}")
            second.stdin.close()
            run_rank(0, f"{folder}/store", rates)


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--first", *rates]:
            first_host(rates)
        case ["--second", store, *rates]:
            sys.stdin.read()  # until the link is there
            run_rank(1, store, rates)
        case rates:
            isolate = ["unshare", "--net", *(["--map-root-user"] if os.geteuid() else [])]
            sys.exit(subprocess.call([*isolate, sys.executable, __file__, "--first", *(rates or ["1gbit", "10gbit"])]))
