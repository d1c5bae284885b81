"""What reaches an engine, what comes back, and the pages of `serve` itself."""

import hashlib
import json
import os
import subprocess

import pytest

from harness import eventually
from harness.commands import names
from harness.paths import SANITIZED
from harness.promtool import promtool
from harness.served import reply_on, resident_mib

BODY = b'{"model": "a"}'


@pytest.fixture
def server(serve):
    return serve({"a": {"mem": "8GiB", "aliases": ["gpt-4"]}, "org/b.1": "8GiB"})


def digest(body):
    return hashlib.sha256(body).hexdigest()


def request(fields=b"", body=BODY):
    head = b"POST /v1/x HTTP/1.1\r\nHost: h\r\n%sContent-Length: %d\r\n\r\n"
    return head % (fields, len(body)) + body


def form(*parts):
    head = b'--cut\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    return b"".join(head % name + value + b"\r\n" for name, value in parts) + b"--cut--\r\n"


def test_a_request_arrives_as_it_was_sent_and_so_does_its_reply(server):
    body = '{"messages": [{"model": "no"}], "mod\\u0065l": "gpt-4", "x": "模型"}'.encode()
    reply = server.post(body, "/v1/any/route?x=%2F", X_Mine="1", Connection="x-hop", X_Hop="1")
    seen = reply.json()
    assert (seen["model"], seen["path"], seen["body"]) == ("a", "/v1/any/route?x=%2F", digest(body))
    assert seen["headers"]["X-Mine"] == "1"
    assert not {"X-Hop", "Connection"} & set(seen["headers"])
    assert reply.headers["X-Engine"] == "a"
    assert server.begin("a", status=422).reply().status == 422


@pytest.mark.parametrize(
    ("method", "path", "model", "target"),
    [
        ("GET", "/models/a/props?x=1", "a", "/props?x=1"),
        ("DELETE", "/models/org/b.1/v1/files/3", "org/b.1", "/v1/files/3"),
        ("POST", "/models/org%2Fb.1/tokenize", "org/b.1", "/tokenize"),
        ("GET", "/models/gpt-4", "a", "/"),
        ("GET", "/v1/realtime?model=org%2Fb.1", "org/b.1", "/v1/realtime?model=org%2Fb.1"),
    ],
)
def test_the_path_or_the_query_can_name_the_model(server, method, path, model, target):
    seen = server.call(method, path).reply().json()
    assert (seen["method"], seen["model"], seen["path"]) == (method, model, target)


def test_the_model_is_found_in_a_form_behind_a_large_file(server):
    decoy = b'Content-Disposition: form-data; name="model"\r\n\r\na'
    body = form((b"file", os.urandom(20 << 20) + decoy), (b"model", b"org/b.1"), (b"x", decoy))
    kind = 'multipart/form-data; boundary="cut"'
    seen = server.post(body, "/v1/audio/transcriptions", Content_Type=kind).json()
    assert (seen["model"], seen["body"]) == ("org/b.1", digest(body))


def test_a_chunked_body_arrives_whole(server):
    assert server.post(iter([BODY[:5], BODY[5:]])).json()["body"] == digest(BODY)


def test_a_client_that_expects_100_continue_gets_it(server):
    connection = server.connect(request(b"Expect: 100-continue\r\n").removesuffix(BODY))
    assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
    connection.sendall(BODY)
    assert "Expect" not in reply_on(connection).json()["headers"]


def test_pipelined_requests_are_answered_in_order(server):
    head = b"HEAD /models/a/x HTTP/1.1\r\n\r\n"
    last = request(b"Connection: close\r\nStatus: 202\r\n")
    connection = server.connect(request(b"Status: 201\r\n") + head + request(body=b"{") + last)
    replies = connection.makefile("rb").read().split(b"HTTP/1.1 ")[1:]
    assert [reply[:3] for reply in replies] == [b"201", b"200", b"400", b"202"]


def test_a_reply_streams_through_as_it_comes(server):
    call = server.begin("a", stream=0, hold="go")
    response = call.connection.getresponse()
    assert response.readline() == b"data: first\n"
    server.touch("go")
    assert response.read() == b"data: last\n"


def test_a_client_of_http_1_0_gets_no_chunks(server):
    connection = server.connect(request(b"Stream: 0\r\n").replace(b"/1.1", b"/1.0"))
    assert connection.makefile("rb").read().endswith(b"\r\n\r\ndata: first\ndata: last\n")


def test_a_reply_that_ends_with_its_connection_arrives_whole(server):
    raw = b"HTTP/1.1 103 Hints\r\n\r\nHTTP/1.0 200 OK\r\n\r\n[1]"
    assert server.ask("a", raw=raw.hex()) == [1]


@pytest.mark.parametrize("raw", [b"SSH-2.0\r\n\r\n", b"HTTP/1.1 020 OK\r\n\r\n"])
def test_a_reply_that_is_not_http_is_a_502(server, raw):
    reply = server.begin("a", raw=raw.hex()).reply()
    assert "is not HTTP" in reply.error(502, "engine_failed")


def test_a_slow_reader_holds_the_engine_back_and_costs_no_memory(server):
    response = server.begin("a", stream=300).connection.getresponse()
    server.ask("a", takes=0.5)
    assert "a has streamed" not in server.journal()
    assert len(response.read()) == (300 << 20) + len("data: first\ndata: last\n")
    assert SANITIZED or resident_mib(server.process.pid) < 40


@pytest.mark.parametrize("headers", [{}, {"stream": 0}])
def test_a_client_that_goes_away_cancels_its_request_at_the_engine(server, headers):
    call = server.begin("a", hold="never", **headers)
    server.await_entry("a holds")
    call.connection.close()
    server.await_entry("a was cancelled")
    server.await_idle("a")


def test_a_websocket_passes_both_ways_and_keeps_its_model_busy(server):
    head = b"GET /models/a/ws HTTP/1.1\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    with server.connect(head) as connection, connection.makefile("rb") as incoming:
        lines = list(iter(incoming.readline, b"\r\n"))
        assert lines[0].startswith(b"HTTP/1.1 101")
        assert {b"Upgrade: websocket\r\n", b"Sec-WebSocket-Accept: yes\r\n"} <= set(lines)
        assert incoming.read(5) == b"hello"
        for frame in (b"\x81\x00", os.urandom(100_000)):
            connection.sendall(frame)
            assert incoming.read(len(frame)) == frame
        assert server.metric("requests_in_flight", "a") == 1
    server.await_entry("a saw the socket close")
    eventually(lambda: server.metric("requests_in_flight", "a") == 0)


def test_the_list_of_models_has_each_one_s_state(server):
    server.ask("a")
    page = server.get("/v1/models").json()
    assert page["object"] == "list"
    assert [(one["id"], one["object"], one["state"], one["aliases"]) for one in page["data"]] == [
        ("a", "model", "ready", ["gpt-4"]),
        ("org/b.1", "model", "stopped", []),
    ]
    assert server.get("/v1/models/org/b.1").json() == page["data"][1]
    assert server.get("/health").json() == {"status": "ok"}


def test_an_unknown_model_is_a_404_with_the_known_names(server):
    for reply in (server.begin("x").reply(), server.get("/v1/models/x"), server.get("/models/x/y")):
        message = reply.error(404, "model_not_found")
        assert names(message, '"x"', "a, gpt-4, org/b.1")


def test_the_metrics_count_for_each_model_and_pass_promtool(server):
    for _ in range(3):
        server.ask("a")
    names = ("requests_total", "requests_unloaded_total", "cold_starts_total")
    assert [server.metric(name, "a") for name in names] == [3, 1, 1]
    assert [server.metric(name, "org/b.1") for name in names] == [0, 0, 0]
    assert server.metric("load_seconds_count", "a", kind="start") == 1
    assert 0.005 < server.metric("load_seconds_sum", "a", kind="start") < 30
    assert server.metric("model_state", "a", state="ready") == 1
    check = [promtool(), "check", "metrics"]
    done = subprocess.run(check, input=server.get("/metrics").body, capture_output=True)
    assert done.returncode == 0, done


def test_a_run_of_requests_writes_few_events(host, server):
    for _ in range(200):
        server.post(json.dumps({"model": "a"})).json()
    assert len(host.events()) < 20
