"""Kills the daemon at random moments while it is busy. --crash-rounds sets how often."""

import contextlib
import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from harness import H100_GRANTABLE, Api, GiB

CLIENTS = 16
RECALL_DEVICE, LINGER_DEVICE, RESET_DEVICE = "567"
LONG_MS = 600_000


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
            answer = api.Acquire(bytes=size, request_id=request_id, devices=list("01234"))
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


class Story:
    """Goes round `steps`, each of which is safe to repeat, and knows which one got no answer."""

    def __init__(self):
        self.round = self.step = 0

    def work(self, api):
        with contextlib.suppress(grpc.RpcError):
            while True:
                self.advance(api)

    def advance(self, api):
        self.steps[self.step](self, api)
        self.step = (self.step + 1) % len(self.steps)
        self.round += self.step == 0


class Sleeper(Story):
    """A model falls idle, is recalled for a waiter, shrinks, and grows again when that has gone."""

    def __init__(self, api):
        super().__init__()
        self.model = api.Acquire(bytes=60 * GiB, devices=[RECALL_DEVICE], label="model").grant.id
        self.call = None

    def ask(self, api):
        fields = {"request_id": f"waiter/{self.round}", "label": "waiter", "wait_ms": LONG_MS}
        self.call = api.future("Acquire", bytes=40 * GiB, devices=[RECALL_DEVICE], **fields)

    def fall_idle(self, api):
        grant = api.SetIdle(grant_id=self.model, keep_bytes=GiB, worth=self.round).grant
        assert grant.idle.keep_bytes == GiB

    def hear_recall(self, api):
        self.ask(api)
        states = (one.grant for one in api.WatchGrant(grant_id=self.model))
        assert next(one for one in states if one.HasField("recall")).recall.keep_bytes == GiB

    def shrink(self, api):
        assert api.Resize(grant_id=self.model, bytes=GiB).grant.bytes == GiB

    def serve_waiter(self, api):
        self.waiter = self.call.result().grant.id
        assert self.waiter

    def release(self, api):
        api.Release(grant_id=self.waiter)

    def wake(self, api):
        assert api.Resize(grant_id=self.model, bytes=60 * GiB, wait_ms=LONG_MS).grant.bytes

    steps = (fall_idle, hear_recall, shrink, serve_waiter, release, wake)

    def check(self, api, grants, waiters):
        [model] = (grant for grant in grants if grant.label == "model")
        served = sum(grant.label == "waiter" for grant in grants)
        waiting = sum(waiter.label == "waiter" for waiter in waiters)
        state = (model.bytes // GiB, model.HasField("idle"), model.HasField("recall"))
        # Before and after each step, with how often the waiter may be there. A commit in the middle
        # of a batch can store a waiter before the end of that batch has made its recall.
        assert (state, served + waiting) in [
            [((60, False, False), 0), ((60, True, False), 0)],
            [((60, True, False), 0), ((60, True, False), 1), ((60, True, True), 1)],
            [((60, True, True), 1), ((1, True, False), 1)],
            [((1, True, False), 1)],
            [((1, True, False), 1), ((1, True, False), 0)],
            [((1, True, False), 0), ((1, False, False), 0), ((60, False, False), 0)],
        ][self.step]
        was_recalled = self.step > 1 or model.HasField("recall")
        assert model.recall_count == self.round + was_recalled
        assert not model.HasField("idle") or model.idle.worth == self.round
        if self.step == 1:
            self.advance(api)  # wherever the kill fell, the waiter's retry must lead to a recall
        elif self.step in (2, 3):
            self.ask(api)


class Restarter(Story):
    """A server's grant lingers and is taken over, again and again."""

    def __init__(self, api):
        super().__init__()
        self.round = -1
        self.take_over(api)
        self.round = 0

    def leave(self, api):
        api.Release(grant_id=self.server, linger=True)

    def take_over(self, api):
        fields = {"request_id": f"server/{self.round}", "label": "server", "linger_ms": LONG_MS}
        self.server = api.Acquire(bytes=60 * GiB, devices=[LINGER_DEVICE], **fields).grant.id
        assert self.server

    steps = (leave, take_over)

    def check(self, _api, grants, _waiters):
        [server] = (grant for grant in grants if grant.label == "server")
        state = (server.id == self.server, server.HasField("lingers_for_ms"))
        assert state in [[(True, False), (True, True)], [(True, True), (False, False)]][self.step]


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
    api = host.start().api
    stories = [Sleeper(api), Restarter(api)]
    host.crash()
    with ThreadPoolExecutor(CLIENTS + 3) as pool:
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

            listed = host.api.ListGrants()
            for story in stories:
                story.check(host.api, listed.grants, listed.waiters)
            grants = [grant for grant in listed.grants if not grant.label]
            assert len({grant.request_id for grant in grants}) == len(grants)
            for client in clients:
                client.check(host.api, grants)
            unlabelled = sum(not grant.label for grant in host.api.ListGrants().grants)
            assert unlabelled == sum(len(client.held) for client in clients)

            connections = [Api(host.socket) for _ in range(CLIENTS + 3)]
            actors = zip(clients + stories, connections, strict=False)
            work = [pool.submit(actor.work, api) for actor, api in actors]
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
    print("{} recalls, {} takeovers".format(*(story.round for story in stories)))
    assert acknowledged > rounds
    assert all(story.round > 0 for story in stories)
