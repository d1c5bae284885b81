"""This build's .deb over the released one, while that one's daemon and jobs run."""

from harness import GiB, eventually
from harness.debian import DebianRoot, build_package


def test_the_package_upgrades_the_released_one_under_live_grants(host, release, released):
    [old], new = release.glob("*.deb"), build_package(host)
    versions = [
        host.run("dpkg-deb", "--field", one, "Version").stdout.strip() for one in (old, new)
    ]
    host.run("dpkg", "--compare-versions", versions[0], "lt", versions[1])
    root = DebianRoot(host)
    root.dpkg("--install", old)
    edited = host.config.read_text().replace('# limit = "auto"', 'limit = "64GiB"')
    host.config.write_text(edited)
    host.start()
    job = host.spawn("gpuadmit", "run", "--mem", "40GiB", "--", "cat")
    assert job.ask("running") == "running"
    lease = host.api.Acquire(bytes=GiB, lease_only=True, ttl_ms=3_600_000).grant.id
    waiter = host.spawn("gpuadmit", "run", "--mem", "30GiB", "--wait", "forever", "--", "cat")
    eventually(host.waiters)
    grants = host.grant_ids()

    root.dpkg("--force-confold", "--install", new)
    assert host.config.read_text() == edited
    assert (host.json("status")["version"], host.grant_ids()) == (versions[0], grants)

    # Under systemd the package makes this restart. The driver stays as it is through an upgrade.
    host.stop()
    host.machine = None
    host.start(prefix=[released / "bin/gpuadmit-sim", "exec"])
    assert (host.json("status")["version"], host.grant_ids()) == (versions[1], grants)
    assert host.records()[0]["capacity_bytes"] == 64 * GiB
    assert job.ask("still running") == "still running"
    assert job.finish().returncode == 0
    assert waiter.ask("started") == "started"
    assert host.api.Release(grant_id=lease).released
    assert [grant["bytes"] for grant in host.grants()] == [30 * GiB]
