"""Engines start one at a time, and `gpuadmit run` finds out when each is ready."""

import socket

import pytest

from harness import GiB, eventually, gpu, machine
from harness.commands import Health, dry_run, is_silent, names, program, refused, run


@pytest.mark.parametrize("ending", ["ready", "dead", "timed out"])
def test_the_second_of_two_vllm_servers_starts_only_after_the_first(host, health, ending):
    host.start(machine(gpu("4090")))
    vllm = program(host, "vllm")
    timeout = "3s" if ending == "timed out" else "15m"
    with Health() as other_health:
        first = run(
            host, "--gate-timeout", timeout, "--", vllm, "serve", "--port", health.port, mem="11GiB"
        )
        eventually(host.grants)
        second = run(host, "--", vllm, "serve", "--port", other_health.port, mem="6GiB")
        assert first.line().endswith("--gpu-memory-utilization 0.4677")
        if ending != "timed out":
            assert names(second.line(second.stderr), "start gate", "1-1 vllm serve")
            assert host.gates() == ["STARTING", "WAITING"]
            assert host.device()["granted_bytes"] == 17 * GiB
            assert is_silent(second)
        if ending == "ready":
            health.status = 200
        elif ending == "dead":
            first.end()
        assert second.line().endswith("--gpu-memory-utilization 0.2551")
        before = {"ready": ["READY"], "dead": [], "timed out": ["TIMED_OUT"]}[ending]
        assert host.gates() == [*before, "STARTING"]
        assert set(health.paths) == {"/health"}


def test_an_ordinary_command_does_not_wait_at_the_gate(h100):
    h100.grant("1GiB", "--gate")
    assert h100.cli("run", "--mem", "1GiB", "--", "echo", "ran").stdout == "ran\n"


@pytest.mark.parametrize("wait", ["0", "1s"])
@pytest.mark.parametrize(("words", "status"), [(["run", "--", "echo"], 125), (["acquire"], 3)])
def test_a_wait_covers_the_gate_and_the_grant_is_given_back(h100, wait, words, status):
    first = h100.grant("1GiB", "--gate", "--label", "slow")
    options = ["--mem", "1GiB", "--gate", "--wait", wait]
    refusal = h100.json(words[0], *options, *words[1:], status=status)["refusal"]
    assert (refusal["reason"], refusal["waiting_can_help"]) == ("WAIT_ELAPSED", True)
    assert f"grant {first['id']} slow ({first['user']}, pid {first['pid']})" in refusal["message"]
    assert h100.grant_ids() == [first["id"]]


@pytest.mark.parametrize("wait", [[], ["--wait", "1h"]])
def test_acquire_passes_a_gate_that_opens_within_its_wait_or_has_no_limit(h100, wait):
    first = h100.grant("1GiB", "--gate")
    second = h100.spawn("gpuadmit", "acquire", "--mem", "1GiB", "--gate", *wait)
    assert "start gate" in second.line(second.stderr)
    h100.cli("ready", first["id"])
    assert second.line() == "1-2"
    assert h100.gates() == ["READY", "STARTING"]


def test_a_repeat_that_gives_up_at_the_gate_leaves_the_first_runs_grant(h100):
    h100.grant("1GiB", "--gate")
    words = ("--gate", "--request-id", "job", "--", "true")
    run(h100, *words)
    eventually(lambda: h100.gates() == ["STARTING", "WAITING"])
    assert "start gate" in refused(h100, "--wait", "0", *words, mem="1GiB")


def test_status_shows_who_is_starting_and_who_waits_at_the_gate(h100):
    assert "Start gate" not in h100.cli("status").stdout
    h100.grant("1GiB", "--gate", "--label", "slow")
    run(h100, "--gate", "--label", "next", "--", "true")
    eventually(lambda: h100.gates() == ["STARTING", "WAITING"])
    lines = h100.cli("status").stdout.partition("Start gate\n")[2].splitlines()
    assert [line.split()[:5] for line in lines[:2]] == [
        ["starting", "1-1", "GPU", "0", "slow"],
        ["waiting", "1-2", "GPU", "0", "next"],
    ]


def test_each_engines_health_route_follows_its_own_settings(h100):
    def url(*command, **env):
        return dry_run(h100, "--", *command, env=env)["ready_url"]

    assert url("vllm", "serve") == "http://127.0.0.1:8000/health"
    assert url("sglang", "serve", "--host", "::") == "http://[::1]:30000/health"
    assert url("llama-server") == "http://127.0.0.1:8080/health"
    assert url("llama-server", LLAMA_ARG_PORT="9") == "http://127.0.0.1:9/health"
    assert url("vllm", "--host=127.0.0.2", "--port=810{lane}") == "http://127.0.0.2:8100/health"


@pytest.mark.parametrize(("address", "name"), [("127.0.0.1", "localhost"), ("::1", "[::1]")])
def test_a_ready_url_gates_any_command_until_it_answers(h100, address, name):
    try:
        server = Health(address)
    except OSError:
        pytest.skip(f"this machine has no {address}")
    with server:
        run(h100, "--ready-url", f"http://{name}:{server.port}/up?lane={{lane}}", "--", "cat")
        eventually(lambda: len(server.paths) > 1)
        assert h100.gates() == ["STARTING"]
        server.status = 200
        eventually(lambda: h100.gates() == ["READY"])
        assert set(server.paths) == {"/up?lane=0"}


def test_a_server_that_is_not_listening_yet_or_talks_nonsense_is_not_ready(h100):
    with socket.socket() as server:
        server.bind(("127.0.0.1", 0))
        server.settimeout(30)
        url = f"http://127.0.0.1:{server.getsockname()[1]}"
        run(h100, "--ready-url", url, "--", "cat").ask("started")
        server.listen()
        for answer in (b"", b"200 OK\r\n\r\n", b"HTTP/1.1 302 Found\r\n\r\n", b"x" * 20000):
            with server.accept()[0] as connection:
                assert h100.gates() == ["STARTING"]
                assert connection.recv(4096).startswith(b"GET / HTTP/1.1\r\n")
                connection.sendall(answer)
        with server.accept()[0] as connection:
            assert h100.gates() == ["STARTING"]
            connection.sendall(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
            eventually(lambda: h100.gates() == ["READY"])


def test_a_bad_ready_url_is_refused_before_the_wait(h100):
    h100.grant("76GiB")
    for url in ("localhost:1", "https://localhost:1", "http://localhost:99999", "http://:1"):
        assert names(refused(h100, "--ready-url", url, "--", "true"), url, "URL")


def test_another_servers_answer_does_not_open_the_gate(h100, health):
    health.status = 200
    process = run(h100, "--", program(h100, "vllm"), "serve", "--port", health.port)
    assert names(process.line(process.stderr), f":{health.port}/health", "start gate")
    process.line()
    assert (h100.gates(), len(health.paths)) == (["STARTING"], 1)


def test_readiness_that_comes_while_the_daemon_is_away_is_reported_later(h100, health):
    run(h100, "--", program(h100, "sglang"), "--port", health.port).line()
    second = run(h100, "--gate", "--", "echo", "ran")
    eventually(lambda: h100.gates() == ["STARTING", "WAITING"])
    h100.crash()
    asked = len(health.paths)
    health.status = 200
    eventually(lambda: len(health.paths) > asked)
    h100.start()
    assert second.line() == "ran"


def test_a_command_can_report_ready_itself(h100):
    script = "gpuadmit ready $GPUADMIT_GRANT_ID; exec cat"
    run(h100, "--gate", "--", "sh", "-c", script).line()
    assert h100.gates() == ["READY"]
