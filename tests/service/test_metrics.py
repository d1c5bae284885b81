"""Prometheus metrics and the alert rules."""

import http.client
import os
import re
import socket
from pathlib import Path

import pytest

from harness import H100_GRANTABLE, H100_UUID, ROOT, GiB, eventually
from harness.commands import names
from harness.namespaces import loopback_only
from harness.promtool import promtool
from harness.users import ALICE, BOB, CAROL, as_user

RULES = ROOT / "config/alerts/gpuadmit.yml"


@pytest.fixture
def port():
    """A loopback port that stays reserved: only a listener with SO_REUSEADDR can share it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def listen(port):
    return f'[metrics]\nlisten = "localhost:{port}"\n'


def scrape(port):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=15)
    try:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()
    finally:
        connection.close()


def values(text, name, by=None):
    """Each value of a metric, by the label `by`."""
    found = {}
    for labels, value in re.findall(rf"^gpuadmit_{name}(\{{.*\}})? (\S+)$", text, re.MULTILINE):
        found[by and re.search(f'{by}="([^"]*)"', labels)[1]] = float(value)
    return found if by else found[None]


def tcp_addresses(host):
    """Where the daemon listens, as the kernel writes it."""
    proc = Path(f"/proc/{host.daemon.pid}")
    own = {os.path.realpath(fd).rpartition("/")[2] for fd in (proc / "fd").iterdir()}
    rows = [line.split() for net in proc.glob("net/tcp*") for line in net.read_text().splitlines()]
    return [row[1] for row in rows if f"socket:[{row[9]}]" in own]


def test_the_metrics_give_the_ledgers_figures(host, port):
    host.start(config=listen(port))
    host.grant("10GiB", holder=host.gpu_process("4GiB"))
    host.gpu_process("2GiB")
    host.refusal("80GiB", status=4)
    host.refusal("70GiB", "--wait", "200ms")
    host.waiter("70GiB")
    host.cli("drain", 0)
    host.await_device(foreign_bytes=2 * GiB)

    text = scrape(port)
    sizes = values(text, "device_bytes", "state")
    expected = {"grantable": H100_GRANTABLE, "granted": 10 * GiB, "used": 4 * GiB}
    assert sizes.items() >= (expected | {"foreign": 2 * GiB, "orphan": 0}).items()
    health = {"HEALTHY": 0, "DRAINING": 1, "UNKNOWN": 0, "FAULTED": 0}
    assert values(text, "device_health", "health") == health
    assert values(text, "device_health_generation", "uuid") == {H100_UUID: 1}
    counts = ("grants", "waiters", "backend_health_generation", "wait_seconds_count")
    assert [values(text, name) for name in counts] == [1, 1, 1, 3]
    assert values(text, "wait_seconds_sum") >= 0.19
    assert values(text, "decision_seconds_count") >= 4
    decisions = values(text, "decisions_total", "reason")
    assert {reason: count for reason, count in decisions.items() if count} == {
        "GRANTED": 1,
        "NEVER_FITS": 1,
        "WAIT_ELAPSED": 1,
    }
    assert values(text, "info", "simulated") == {"true": 1}


def test_the_metrics_show_who_is_recalled_for_whom(host, port):
    host.start(config=listen(port))
    host.cli("idle", host.grant("1GiB")["id"])
    job = host.grant("60GiB", "--preemptible", "--grace", "0")
    host.waiter("60GiB", "--label", "urgent")
    text = scrape(port)
    assert [values(text, f"{name}_grants") for name in ("idle", "recalled", "late")] == [1, 1, 0]
    kinds = {"idle": 0, "preemption": 1, "time_limit": 0, "asked": 0}
    assert values(text, "recalls_total", "kind") == kinds
    assert values(text, "recall_late", "for_name") == {"urgent": 0}
    eventually(lambda: values(scrape(port), "late_grants") == 1)
    assert values(scrape(port), "recall_late", "grant") == {job["id"]: 1}
    assert values(scrape(port), "late_holders_total") == 1


def test_promtool_accepts_the_metrics_whatever_a_label_holds(host, port):
    host.start("workstation", listen(port))
    label = ("--label", '"} 1\nforged_metric{a="\\', "--device", "0")
    host.grant("1GiB..100GiB", "--preemptible", *label)
    host.waiter("1GiB", *label)
    text = scrape(port)
    assert "\nforged" not in text
    with host.write("metrics", text).open() as metrics:
        done = host.run(promtool(), "check", "metrics", stdin=metrics)
    assert done.stdout + done.stderr == ""
    for name in re.findall(r"gpuadmit_\w+", RULES.read_text()):
        assert f"# TYPE {name} " in text


def test_each_alert_fires_for_its_trouble_and_none_for_a_sound_host(host):
    host.run(promtool(), "check", "rules", RULES)
    done = host.run(promtool(), "test", "rules", Path(__file__).with_name("alerts_test.yml"))
    assert "SUCCESS" in done.stdout


def test_a_driver_that_cannot_be_read_shows_even_with_no_device_known(host, port):
    host.start(config=listen(port))
    assert values(scrape(port), "driver_failing") == 0
    host.stop()
    host.sim("driver", "mismatched")
    host.state = host.folder / "new"
    host.start()
    text = scrape(port)
    assert (values(text, "driver_failing"), values(text, "device_health", "health")) == (1, {})


def test_a_device_without_install_telemetry_is_left_out(host, port):
    host.start(
        "workstation", f'{listen(port)}[[device]]\nmatch = "41:00.0"\ninstall_telemetry = false'
    )
    assert set(values(scrape(port), "device_health_generation", "device_ordinal")) == {"0", "2"}


def test_nothing_listens_on_tcp_but_the_metrics_on_loopback(host, port):
    assert tcp_addresses(host.start()) == []
    host.stop()
    assert tcp_addresses(host.start(config=listen(port))) == [f"0100007F:{port:04X}"]


def test_a_port_in_use_stops_the_start_and_is_named(host):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        done = host.run(*host.configure(config=listen(port)).daemon_command(), status=1)
    assert names(done.stderr, "metrics.listen", f"127.0.0.1:{port}")
    assert host.start(config="").records()[0]["backend_health_generation"] == 1


def test_a_silent_connection_to_the_metrics_stalls_no_scrape_grant_or_stop(host, port):
    host.start(config=listen(port))
    with socket.create_connection(("127.0.0.1", port)):
        host.grant("1GiB")
        assert values(scrape(port), "grants") == 1
        host.stop()


def test_the_largest_users_have_series_of_their_own_and_the_rest_are_summed_up(shared, port):
    shared.start("h100", listen(port) + 'most_users = 1\n[access]\ndefault_quota = "50GiB"')
    for uid, size in ((ALICE, "30GiB"), (BOB, "2GiB"), (CAROL, "3GiB")):
        shared.grant(size, holder=shared.idler(**as_user(uid)), **as_user(uid))
    shared.gpu_process("4GiB", **as_user(BOB))
    shared.await_device(foreign_bytes=4 * GiB)
    text = scrape(port)
    found = re.findall(r'(?m)^gpuadmit_user_bytes\{state="(\w+)",user="(.*)"\} ([1-9]\S*)$', text)
    assert {(user, state): float(value) / GiB for state, user, value in found} == {
        (str(ALICE), "granted"): 30,
        (str(ALICE), "quota"): 50,
        ("(others)", "granted"): 5,
        ("(others)", "ungranted"): 4,
    }
    assert values(text, "user_grants", "user") == {str(ALICE): 1, "(others)": 2}


def test_a_reload_starts_and_stops_them_and_a_port_that_is_taken_changes_nothing(h100, port):
    h100.grant("1GiB")
    h100.configure(config=listen(port)).cli("reload")
    assert values(scrape(port), "decisions_total", "reason")["GRANTED"] == 1
    with socket.create_server(("127.0.0.1", 0)) as other:
        h100.configure(config=listen(other.getsockname()[1]) + "[access]\ndefault_quota = 0")
        assert f":{other.getsockname()[1]}" in h100.cli("reload", status=1).stderr
    h100.grant("1GiB")
    assert values(scrape(port), "grants") == 2
    h100.configure(config="").cli("reload")
    with pytest.raises(ConnectionRefusedError):
        scrape(port)


def test_an_admin_may_serve_them_on_every_address(host):
    inside = loopback_only(host)
    host.start("h100", '[metrics]\nlisten = "0.0.0.0:9402"', prefix=inside)
    done = host.run(*inside, "curl", "-sS", "--noproxy", "*", "http://127.0.0.2:9402/metrics")
    assert values(done.stdout, "grants") == 0
