"""The torchrun example of docs/recipes.md, with two ranks on the CPU."""

import json
import shlex

from harness import eventually
from harness.recipes import examples

STARTING_S = 180

# Trains until SIGTERM, unless there is a checkpoint.
TRAINING = """
import json, os, signal, time
from pathlib import Path
import torch
import torch.distributed as dist

signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
dist.init_process_group("gloo")
rank = dist.get_rank()
total = torch.tensor([rank + 1])
dist.all_reduce(total)
names = ("GPUADMIT_GRANT_ID", "CUDA_VISIBLE_DEVICES", "GPUADMIT_RESTARTS")
os.write(1, (json.dumps([rank, total.item(), *map(os.getenv, names)]) + "\\n").encode())

checkpoint = Path(f"checkpoint-{rank}")
while not signals and not checkpoint.exists():
    time.sleep(0.01)
dist.barrier()
checkpoint.touch()
dist.destroy_process_group()
"""


def test_all_ranks_share_one_grant_and_start_again_after_a_recall(host, install, offline):
    install("pytorch", "pytorch-cpu", "grpcio", "protobuf").start("8xh100")
    host.write("train.py", TRAINING)
    log = host.folder / "torchrun.log"
    # Ranks find each other by the host's name, which may stand for an address that is not there.
    env = {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "2,5"}
    (recipe,) = examples()["torchrun", "sh"]
    with log.open("w") as stderr:
        job = host.spawn(*offline, *shlex.split(recipe), cwd=host.folder, env=env, stderr=stderr)
    gpus = ",".join(host.device(ordinal)["uuid"] for ordinal in (2, 5))

    def await_ranks(restarts):
        (grant_id,) = eventually(host.grant_ids)
        ranks = sorted(json.loads(job.line(timeout=STARTING_S)) for _ in range(2))
        assert ranks == [[rank, 3, grant_id, gpus, restarts] for rank in (0, 1)]

    try:
        await_ranks("0")
        urgent = host.grant("60GiB", "--device", 5, "--wait", "forever")
        assert len(list(host.folder.glob("checkpoint-*"))) == 2
        eventually(host.waiters)
        assert host.grant_ids() == [urgent["id"]]

        host.cli("release", urgent["id"])
        await_ranks("1")
        assert job.wait(STARTING_S) == 0
        assert host.grants() == []
    finally:
        # The ranks have sessions of their own, so only torchrun can end them.
        job.terminate()
        job.wait(60)
        print(log.read_text())
