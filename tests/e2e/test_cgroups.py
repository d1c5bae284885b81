"""Grants that are bound to real cgroups, of both versions, and to pods."""

import json
import os
import signal

import pytest

import gpuadmit
from harness import GiB, Host, eventually, rpc_error
from harness.cgroups import Cgroup
from harness.commands import names
from harness.namespaces import unshare
from harness.users import ALICE, BOB, as_user, needs_root, share_programs

POD, OTHER_POD = "0a1b2c3d-0000-4000-8000-00000000000a", "0a1b2c3d-0000-4000-8000-00000000000b"


@pytest.fixture(params=["", "pids"], ids=["v2", "v1"])
def cgroup(request):
    cgroup = Cgroup.unique(request.param).make()
    yield cgroup
    cgroup.remove()


@pytest.fixture
def host(cgroup):
    """Its processes end before the cgroup is removed."""
    host = Host()
    yield host
    host.close()


def bind(host, *words, size="10GiB", **options):
    return host.json("acquire", "--mem", size, *words, **options)["grant"]


def use_in(host, cgroup, size):
    process = host.spawn(*cgroup.prefix, "gpuadmit-sim", "use", 0, size)
    assert process.line().startswith("ok")
    return process


def test_a_daemon_in_a_cgroup_namespace_finds_pods_and_refuses_paths(host, cgroup):
    host.start("h100", prefix=[*(cgroup / "daemon").make().prefix, *unshare("--cgroup")])
    said = host.cli("acquire", "--mem", "1GiB", "--cgroup", cgroup.path, status=1).stderr
    assert "cgroup namespace" in said
    bind(host, "--pod", POD)
    use_in(host, (cgroup / f"kubepods/pod{POD}/main").make(), "2GiB")
    host.await_device(used_bytes=2 * GiB, foreign_bytes=0)


def test_it_counts_whoever_is_in_the_cgroup_and_ends_with_that(h100, cgroup):
    job = (cgroup / "job").make()
    first = use_in(h100, job, "2GiB")
    use_in(h100, (cgroup / "jobs").make(), "1GiB")
    grant = bind(h100, "--cgroup", job.path)
    assert (grant["cgroup"], grant["cgroup_seen"], grant.get("pid")) == (job.path, True, None)
    second = use_in(h100, (job / "step").make(), "3GiB")
    h100.await_device(used_bytes=5 * GiB, foreign_bytes=GiB)
    h100.restart().await_device(used_bytes=5 * GiB, foreign_bytes=GiB, orphan_bytes=0)

    first.die()
    second.die()
    h100.await_device(used_bytes=0, granted_bytes=10 * GiB)
    job.remove()
    h100.await_device(granted_bytes=0)
    assert h100.ending_of(grant)["reason"] == "CGROUP_REMOVED"


def test_a_process_that_is_moved_in_while_it_is_on_the_gpu_counts(h100, cgroup):
    process = h100.gpu_process("2GiB")
    bind(h100, "--cgroup", f"{cgroup.folder}/")
    h100.await_device(foreign_bytes=2 * GiB)
    cgroup.add(process)
    h100.await_device(foreign_bytes=0, used_bytes=2 * GiB)


def test_one_that_does_not_exist_yet_is_awaited(h100, cgroup):
    later = cgroup / "later"
    assert not bind(h100, "--cgroup", later.path)["cgroup_seen"]
    assert "cgroup:pending" in h100.restart().cli("grants").stdout
    later.make()
    eventually(lambda: h100.grants()[0]["cgroup_seen"])
    h100.crash()
    later.remove()
    assert h100.start().grants() == []


def test_a_namesake_gets_the_bytes_of_the_cgroup_that_it_replaced(host, cgroup):
    host.start(interval="10s")
    unit = (cgroup / "unit").make()
    bind(host, "--cgroup", unit.path, size="70GiB")
    unit.remove()
    new = bind(host, "--cgroup", unit.make().path, size="70GiB")
    assert host.grant_ids() == [new["id"]]


def waiter_for(host, job):
    host.grant("70GiB")
    words = ["--json", "--mem", "70GiB", "--wait", "forever", "--cgroup", job.path]
    waiter = host.spawn("gpuadmit", "acquire", *words)
    assert eventually(host.waiters)[0]["cgroup"] == job.path
    return waiter


def test_a_waiter_is_told_that_its_cgroup_was_removed(h100, cgroup):
    job = (cgroup / "job").make()
    waiter = waiter_for(h100, job)
    job.remove()
    assert json.loads(waiter.finish().stdout)["refusal"]["reason"] == "GRANT_ENDED"


def test_a_recovered_waiter_leaves_when_its_cgroup_is_removed(h100, cgroup):
    job = (cgroup / "job").make()
    waiter_for(h100, job).send_signal(signal.SIGSTOP)  # so that it does not ask again
    h100.restart()
    assert h100.waiters()
    job.remove()
    eventually(lambda: not h100.waiters(), 5)  # after 10 s it would have left anyway


def test_the_python_library_binds_one(h100, cgroup):
    with gpuadmit.Client(h100.socket).acquire("1GiB", cgroup=cgroup.folder):
        assert h100.grants()[0]["cgroup"] == cgroup.path
    assert h100.grants() == []


@needs_root
def test_only_its_owner_or_an_admin_may_bind_it(host, cgroup):
    share_programs(host).start()
    os.chown(cgroup.folder, ALICE, ALICE)

    def denial(*words):
        return host.cli("acquire", "--mem", "1GiB", *words, status=1, **as_user(BOB)).stderr

    assert names(denial("--cgroup", cgroup.path), "admin", "cgroup", ALICE)
    assert names(denial("--cgroup", (cgroup / "later").path), "admin", "not exist")
    assert names(denial("--pod", POD), "admin", "pods")
    for who in (as_user(ALICE), {}):
        assert bind(host, "--cgroup", cgroup.path, **who)["uid"] == ALICE


def test_a_bad_path_is_explained(h100, cgroup):
    for path, cause in [
        ("ollama.service", "whole path"),
        (f"{cgroup.path}/../x", "whole path"),
        ("/a\nb", "whole path"),
        ("/", "root"),
        (cgroup.mount, "root"),
        (cgroup.folder / "cgroup.procs", "Not a directory"),
    ]:
        said = h100.cli("acquire", "--mem", "1GiB", "--cgroup", path, status=2).stderr
        assert "--cgroup: " in said
        assert cause in said
    assert h100.grants() == []


def test_a_grant_for_pods_finds_them_under_both_schemes_and_outlasts_them(host, cgroup):
    host.start(config='[access]\ndefault_quota = "1GiB"')
    grant = bind(host, "--pod", POD.upper())
    assert (grant["user"], grant["pods"]) == ("kubernetes", [POD])
    systemd = f"kubepods.slice/kubepods-pod{OTHER_POD.replace('-', '_')}.slice/cri-f00d.scope"
    first = use_in(host, (cgroup / f"kubepods/burstable/pod{POD}/f00d").make(), "2GiB")
    second = use_in(host, (cgroup / systemd).make(), "3GiB")
    host.await_device(used_bytes=2 * GiB, foreign_bytes=3 * GiB)
    host.api.SetPods(grant_id=grant["id"], pods=[POD, OTHER_POD])
    host.restart().await_device(used_bytes=5 * GiB, foreign_bytes=0)

    first.die()
    second.die()
    cgroup.remove()
    host.restart().await_device(used_bytes=0, pod_bytes=11 * GiB, pod_grants=1)
    with rpc_error("FAILED_PRECONDITION", "pods"):
        host.api.SetPods(grant_id=host.grant("1GiB")["id"], pods=[POD])
