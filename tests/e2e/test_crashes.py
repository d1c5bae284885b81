"""Kills the daemon at random moments under 16 clients. --crash-rounds sets how often."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import H100_GRANTABLE, Api, GiB

CLIENTS = 16
RESET_DEVICE = "7"


class Client:
    """Knows what it was told. The one call that got no answer may have gone either way."""

    def __init__(self, name, seed):
        self.name = name
        self.random = random.Random(f"{seed}/{name}")
        self.held = {}  # request id: (grant id, bytes)
        self.ids = set()
        self.unanswered = None
        self.calls = 0

    def work(self, api):
        try:
            while True:
                self.calls += 1
                self.unanswered = self.choose()
                self.perform(api, *self.unanswered)
        except grpc.RpcError as error:
            if error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED):
                raise

    def choose(self):
        size = self.random.randint(1, 20) * GiB
        if len(self.held) < self.random.randint(1, 6):
            return "acquire", f"{self.name}/{self.calls}", size
        return self.random.choice(["release", "resize"]), self.random.choice(list(self.held)), size

    def perform(self, api, action, request_id, size):
        if action == "release":
            api.Release(grant_id=self.held[request_id][0])
            del self.held[request_id]
            return
        if action == "acquire":
            answer = api.Acquire(bytes=size, request_id=request_id, devices=list("0123456"))
            assert answer.refusal.reason != answer.refusal.GRANT_ENDED
            assert answer.grant.id not in self.ids, "a grant id was used twice"
        else:
            answer = api.Resize(grant_id=self.held[request_id][0], bytes=size)
        if answer.HasField("grant"):
            self.ids.add(answer.grant.id)
            self.held[request_id] = (answer.grant.id, answer.grant.bytes)

    def check(self, api, grants):
        stored = {
            grant.request_id: (grant.id, grant.bytes)
            for grant in grants
            if grant.request_id.startswith(f"{self.name}/")
        }
        action, doubtful, _ = self.unanswered or (None, None, None)
        assert stored | {doubtful: None} == self.held | {doubtful: None}
        if action == "resize":
            assert stored[doubtful] in (
                self.held[doubtful],
                (self.held[doubtful][0], self.unanswered[2]),
            )
        if action:
            self.perform(api, *self.unanswered)
        if action == "acquire" and doubtful in stored:
            assert self.held[doubtful] == stored[doubtful]
        self.unanswered = None


def declare_resets(api):
    """Raises one device's generation until the daemon dies, and returns the last that it saw."""
    seen = 0
    try:
        while True:
            seen = api.Attach(was_reset=[RESET_DEVICE]).devices[7].device_health_generation
    except grpc.RpcError:
        return seen


@pytest.mark.timeout(3600)
def test_no_acknowledged_grant_is_lost_or_doubled(host, request):
    seed = random.randrange(2**32)
    print("seed", seed)
    chance = random.Random(seed)
    clients = [Client(name, seed) for name in range(CLIENTS)]
    backend = generation = 0
    rounds = request.config.getoption("--crash-rounds")
    host.configure("8xh100")
    with ThreadPoolExecutor(CLIENTS + 1) as pool:
        for _ in range(rounds):
            if chance.random() < 0.3:
                starting = host.spawn(*host.daemon_command())
                time.sleep(chance.uniform(0, 0.05))
                starting.end()
            status = host.start().api.GetStatus()
            assert status.backend_health_generation > backend
            assert status.devices[7].device_health_generation >= generation
            assert all(device.granted_bytes <= H100_GRANTABLE for device in status.devices)
            backend = status.backend_health_generation
            generation = status.devices[7].device_health_generation

            grants = host.api.ListGrants().grants
            assert len({grant.request_id for grant in grants}) == len(grants)
            for client in clients:
                client.check(host.api, grants)
            assert host.api.GetStatus().grant_count == sum(len(c.held) for c in clients)

            connections = [Api(host.socket) for _ in range(CLIENTS + 1)]
            work = [pool.submit(c.work, api) for c, api in zip(clients, connections, strict=False)]
            resets = pool.submit(declare_resets, connections[-1])
            time.sleep(chance.uniform(0.01, 0.15))
            host.crash()
            for done in work:
                done.result()
            generation = max(generation, resets.result())
            for api in connections:
                api.close()
    acknowledged = sum(len(client.ids) for client in clients)
    print(f"{rounds} kills, {acknowledged} acknowledged grants, device generation {generation}")
    assert acknowledged > rounds
