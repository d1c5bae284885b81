"""gpuadmit.ray on two real Ray nodes, each with a daemon. One has two H100s, the other one."""

import ast
import contextlib
import json
import secrets
import sys
import textwrap
from pathlib import Path

import pytest

from harness import H100_GRANTABLE, H100_UUID, ROOT, GiB, MiB, eventually, gpu, machine
from harness.recipes import examples
from harness.sandbox import Sandbox, SandboxHost

ADDRESS = "127.0.0.1:6379"
START = """
import os, time, gpuadmit, gpuadmit.ray, pytest, ray
from cuda_program import GiB, get, use

ray.init(log_to_driver=False)

def fill():
    use(0)
    get.MemAlloc_v2(gpuadmit.ray.grant().bytes)
    return os.environ["CUDA_VISIBLE_DEVICES"]

@gpuadmit.ray.remote(mem="30GiB")
class Holder:
    def __init__(self, *_):
        self.gpu = fill()

    def where(self):
        return self.gpu

@gpuadmit.ray.remote(mem="30GiB", num_cpus=0)
def work(seconds=0):
    gpu, start = fill(), time.time()
    time.sleep(seconds)
    return gpu, start, time.time()
"""


@pytest.fixture(scope="module")
def nodes():
    with contextlib.ExitStack() as stack:
        sandbox = stack.enter_context(contextlib.closing(Sandbox()))
        hosts, token = [], secrets.token_hex()
        head = ["--head", "--include-dashboard=false", f"--temp-dir={sandbox.folder}"]
        for gpus, role in [(machine(gpu(), gpu()), head), ("h100", [f"--address={ADDRESS}"])]:
            host = stack.enter_context(contextlib.closing(SandboxHost(sandbox))).start(gpus)
            host.env |= {"RAY_ADDRESS": ADDRESS, "RAY_USAGE_STATS_ENABLED": "0"}
            host.env |= {"RAY_AUTH_TOKEN": token, "HOME": str(sandbox.folder)}
            host.env["PYTHONPATH"] = f"{ROOT}/tests/harness:{sandbox.folder}"
            offer = json.loads(host.run(sys.executable, "-m", "gpuadmit.ray").stdout)
            offer = json.dumps(offer | {"second": len(hosts)})
            words = ["--block", "--num-cpus=2", "--num-gpus=0", f"--resources={offer}", *role]
            words += ["--node-ip-address=127.0.0.1", f"--object-store-memory={100 * MiB}"]
            command = ["gpuadmit-sim", "exec", Path(sys.executable).with_name("ray"), "start"]
            ray = host.serve("ray", *command, *words, env={"PYTHONUNBUFFERED": "1"})
            eventually(
                lambda host=host, ray=ray: "runtime started" in host.log_of("ray") or ray.poll(), 90
            )
            assert ray.poll() is None, host.log_of("ray")
            hosts.append(host)
        yield hosts


@pytest.fixture
def drive(nodes):
    """Runs a driver, and gives the value that it prints last."""

    def run(script, start=START):
        path = nodes[0].write("driver.py", start + textwrap.dedent(script))
        done = nodes[0].spawn("gpuadmit-sim", "exec", sys.executable, path).finish(200)
        assert done.returncode == 0, done.stderr
        return ast.literal_eval(done.stdout.splitlines()[-1])

    yield run
    for node in nodes:
        eventually(lambda node=node: {one["used_bytes"] for one in node.devices()} == {0})
        eventually(lambda node=node: not node.grants())


def test_the_resources_are_each_reachable_gpus_mib(nodes):
    def offer(**env):
        return nodes[0].run(sys.executable, "-m", "gpuadmit.ray", env=env, status=None)

    names = [f"gpuadmit_{device['uuid']}" for device in nodes[0].devices()]
    assert json.loads(offer().stdout) == dict.fromkeys(names, H100_GRANTABLE // MiB + 1024)
    assert list(json.loads(offer(CUDA_VISIBLE_DEVICES="1").stdout)) == names[1:]
    assert offer(GPUADMIT_SOCKET="/none").stderr.startswith("error: no daemon at /none")


def test_the_docs_example_runs(drive):
    (script,) = examples("ray")["Tasks and actors", "python"]
    assert drive(script, start="") == [19 * GiB, (1, 9 * GiB), (2, 3 * GiB)]


def test_tasks_use_every_gpu_and_overpack_none(drive):
    spans = drive("print(ray.get([work.remote(6) for _ in range(12)]))")
    for uuid in {uuid for uuid, _, _ in spans}:
        here = [(start, end) for gpu, start, end in spans if gpu == uuid]
        assert len(here) == 4
        assert max(sum(start <= at < end for start, end in here) for at, _ in here) == 2


def test_work_goes_where_the_bytes_are(nodes, drive):
    stranger = nodes[0].gpu_process("60GiB", gpu=0)
    nodes[0].cli("drain", 1)
    try:
        assert (
            drive("print([one[0] for one in ray.get([work.remote() for _ in range(3)])])")
            == [H100_UUID] * 3
        )
    finally:
        stranger.die()
        nodes[0].cli("resume", 1)


def test_tasks_do_not_wait_behind_actors_and_a_killed_actor_makes_room(drive):
    taken, used, last = drive("""
        actors = [Holder.options(mem="70GiB").remote() for _ in range(2)]
        used = {one[0] for one in ray.get([work.remote() for _ in range(4)], timeout=60)}
        taken = ray.get([actor.where.remote() for actor in actors])
        actors.append(Holder.options(mem="70GiB").remote())
        ray.get(actors[-1].where.remote())
        ray.kill(actors[0])
        print((taken, list(used), ray.get(Holder.remote().where.remote())))
    """)
    assert len({*taken, *used}) == len(taken + used) == 3
    assert last == taken[0]


def test_an_actor_that_has_not_started_keeps_its_place(drive):
    places = drive("""
        later = ray.remote(num_cpus=0)(lambda: time.sleep(5)).remote()
        actors = []
        for _ in range(3):
            actors.append(Holder.options(mem="50GiB").remote(later))
            time.sleep(1)
        print(ray.get([actor.where.remote() for actor in actors], timeout=60))
    """)
    assert len(set(places)) == 3


def test_a_task_does_not_put_its_child_behind_itself(drive):
    parent, child = drive("""
        @gpuadmit.ray.remote(mem="40GiB")
        def parent():
            children = [work.options(mem="50GiB").remote() for _ in range(4)]
            return fill(), [one[0] for one in ray.get(children, timeout=60)]

        print(ray.get(parent.remote()))
    """)
    assert parent not in child


def test_other_needs_narrow_the_choice_and_a_node_without_its_daemon_is_passed_over(nodes, drive):
    script = "print([one[0] for one in ray.get([work.options({}).remote() for _ in range(3)])])"
    assert drive(script.format("resources={'second': 0.1}")) == [H100_UUID] * 3
    nodes[0].stop()
    try:
        assert drive(script.format("")) == [H100_UUID] * 3
    finally:
        nodes[0].start()


def test_the_grant_comes_before_the_users_imports(nodes, drive):
    module = "import gpuadmit\nSEEN = sum(one.granted_bytes for one in gpuadmit.status())\n"
    (nodes[0].sandbox.folder / "eager.py").write_text(module)
    seen = drive("""
        import eager

        @gpuadmit.ray.remote(mem="3GiB")
        def task():
            return eager.SEEN

        @gpuadmit.ray.remote(mem="3GiB")
        class Actor:
            def seen(self):
                return eager.SEEN

        print([ray.get(task.remote()), ray.get(Actor.remote().seen.remote())])
    """)
    assert seen == [2 * GiB] * 2


def test_rays_own_kinds_of_call_work(drive):
    assert drive("""
        @gpuadmit.ray.remote(mem="2GiB", runtime_env={"env_vars": {"OWN": "1"}}, num_returns=2)
        def nested(depth, *, given):
            inner = ray.get(nested.remote(depth - 1, given=given)) if depth else os.environ["OWN"]
            return inner, given

        @gpuadmit.ray.remote(mem="4GiB", processes=2)
        def stream():
            yield gpuadmit.ray.grant().bytes // GiB
            yield 5

        @gpuadmit.ray.remote(mem="2GiB", max_restarts=1, max_task_retries=1, name="it",
                             concurrency_groups={"io": 1})
        class Actor:
            FACTOR = 1

            def __init__(self, base):
                self.base = base

            @ray.method(num_returns=2, concurrency_group="io")
            async def pair(self):
                return self.base, gpuadmit.ray.grant().id

            async def count(self):
                yield self.base

            @staticmethod
            def plain(value):
                return value * Actor.FACTOR

        actor = Actor.remote(7)
        base, first = ray.get(ray.get_actor("it").pair.remote())
        ray.kill(actor, no_restart=False)
        while ray.get(actor.pair.remote())[1] == first:
            time.sleep(0.1)
        print([
            ray.get(nested.remote(1, given=ray.put("x"))),
            ray.get(list(stream.remote())),
            [base, *ray.get(list(actor.count.remote())), ray.get(actor.plain.remote(8))],
            ray.get(actor.__ray_call__.remote(lambda self: self.base)),
        ])
    """) == [[["1", "x"], "x"], [2, 5], [7, 7, 8], 7]


def test_bad_input_names_the_cause(nodes, drive):
    strangers = [
        node.gpu_process("40GiB", gpu=rank)
        for node, rank in zip([*nodes, nodes[0]], [0, 0, 1], strict=True)
    ]
    try:
        said = drive("""
            @gpuadmit.ray.remote(mem="2GiB")
            class Broken:
                def __init__(self):
                    raise ValueError("its own mistake")

                def __len__(self):
                    return self.size

            def error(call):
                with pytest.raises((gpuadmit.Error, TypeError, ray.exceptions.RayError)) as caught:
                    ray.get(call())
                return str(caught.value)

            print([error(call) for call in [
                lambda: work.options(mem="10 gigs"),
                lambda: work.options(mem="1GiB").remote(),
                lambda: work.options(mem="80GiB").remote(),
                lambda: work.options(num_gpus=1),
                lambda: work.options(processes=0),
                lambda: work.options(wait="soon"),
                lambda: work.remote(1, 2),
                lambda: work(),
                gpuadmit.ray.grant,
                lambda: work.options(mem="60GiB", wait="1s").remote(),
                lambda: work.options(num_cpus=3).remote(),
                lambda: work.options(accelerator_type="H100"),
                lambda: Broken.remote().__len__.remote(),
            ]])
        """)
    finally:
        for stranger in strangers:
            stranger.die()
    expected = ["mem: ", "includes 1024 MiB for CUDA contexts", "the largest has 78984 MiB"]
    expected += ["mem takes its place", "processes: ", "wait: ", "too many", "call work.remote()"]
    expected += ["this is no task or actor", "38024 of 78984 MiB", "has the CPUs"]
    expected += ["the GPU decides the node", "its own mistake"]
    assert [part for part, text in zip(expected, said, strict=True) if part not in text] == []
