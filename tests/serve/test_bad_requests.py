"""Each bad request gets a clear answer, and starts or disturbs nothing."""

import json
import select
import signal
import time

from harness import eventually
from harness.commands import names
from harness.served import reply_on

FORM = "multipart/form-data; boundary=cut"
PART = b'--cut\r\nContent-Disposition: form-data; name="file"\r\n\r\nx\r\n'
HEAD = b"POST /v1/x HTTP/1.1\r\n"


def nested(depth):
    return '{"model": "a", "x": ' + "[" * (depth - 1) + "]" * (depth - 1) + "}"


def test_a_bad_body_is_refused_with_its_cause(serve):
    served = serve({"a": "8GiB"})
    for body, kind, code, cause in [
        ("model=a", "", "bad_json", "not JSON, at byte 1"),
        ('{"model": "a"} x', "", "bad_json", "at byte 16"),
        ('{"model": "a"}\0x', "", "bad_json", "at byte 15"),
        ("", "", "no_model", "neither a body nor ?model="),
        ('{"model": 7}', "", "no_model", "that is a string"),
        ('[{"model": "a"}]', "", "no_model", 'no "model"'),
        (nested(129), "", "too_deep", "more than 128 deep"),
        ("[" * 5_000_000, "", "too_deep", "more than 128 deep"),
        (PART + b"--cut--", FORM, "no_model", 'no part "model"'),
        (PART, FORM, "bad_form", "ends before its last boundary"),
        (PART * 1001 + b"--cut--", FORM, "bad_form", "more than 1000 parts"),
        (PART, "multipart/form-data", "bad_form", "boundary"),
    ]:
        assert cause in served.post(body, Content_Type=kind).error(400, code)
    assert served.journal() == []
    for odd in (nested(128), '\ufeff{"model": "a", "x": [0.00000000001e-2147483639, -Infinity]}'):
        assert served.post(odd.encode()).status == 200


def test_a_bad_head_is_refused_with_its_cause(serve):
    served = serve({"a": "8GiB"}, max_body="1KiB")
    chunked = HEAD + b"Transfer-Encoding: chunked\r\n"
    for sent, status, code in [
        (b"\x16\x03\x01\x02\x00\x01\r\n\r\n", 400, "bad_request"),
        (HEAD + b"X: a\rY: b\r\n\r\n", 400, "bad_request"),
        (HEAD + b"Content-Length: -1\r\n\r\n", 400, "bad_request"),
        (HEAD + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab", 400, "bad_request"),
        (chunked + b"Content-Length: 5\r\n\r\n0\r\n\r\n", 400, "bad_request"),
        (HEAD + b"Transfer-Encoding: gzip\r\n\r\n", 400, "bad_request"),
        (chunked + b"\r\nzz\r\n", 400, "bad_request"),
        (HEAD + b"X: " + b"x" * 40_000, 431, "head_too_large"),
        (HEAD + b"X: x\r\n" * 10_000 + b"\r\n", 431, "head_too_large"),
        (HEAD + b"Content-Length: 1025\r\n\r\n", 413, "body_too_large"),
        (chunked + b"\r\n" + (b"200\r\n" + bytes(512) + b"\r\n") * 3, 413, "body_too_large"),
        (b"GET /admin HTTP/1.1\r\n\r\n", 404, "unknown_route"),
        (b"DELETE /v1/models/a HTTP/1.1\r\n\r\n", 405, "method_not_allowed"),
    ]:
        reply_on(served.connect(sent)).error(status, code)
    assert served.journal() == []


def test_a_client_that_sends_all_of_a_body_that_is_too_large_still_gets_its_answer(serve):
    reply = serve({"a": "8GiB"}, max_body="1MiB").post(bytes(30 << 20))
    assert names(reply.error(413, "body_too_large"), "1.0 MiB", "max_body")


def test_no_spelling_of_a_path_reaches_a_route_for_sleep(serve):
    served = serve({"a": {"mem": "8GiB", "kind": "vllm", "sleep": True}})
    served.ask("a")
    for route in (
        *("sleep", "sleep?level=1", "sleep/", "/sleep", "%73leep", "SLEEP", "%2Fsleep", "\\sleep"),
        *("wake_up", "is_sleeping", "collective_rpc", "release_memory_occupation"),
    ):
        served.post("{}", f"/models/a/{route}").error(403, "private_route")
    for path in ("/v1/../sleep", "/v1/%2e%2e/sleep", "/v1/..%2Fsleep", "/v1/..\\sleep", "/v1/x%00"):
        served.post('{"model": "a"}', path).error(400, "bad_path")
    served.post("{}", "/models/a/sleep#").error(400, "bad_path")
    served.post("{}", "/models/a%2Fsleep").error(404, "model_not_found")
    assert served.journal() == ["a started"]


def test_what_a_request_says_stays_text(serve):
    served = serve({"a": "8GiB"})
    reply = served.begin("$(id)\r\nX-Evil: 1\x1b[2J" + "x" * 50_000).reply()
    message = reply.error(404, "model_not_found")
    assert message.isprintable()
    assert len(message) < 1000
    assert "X-Evil" not in reply.headers
    assert "X-Evil" not in served.log()


def test_only_a_right_key_is_let_in_and_it_does_not_reach_the_engine(host, serve):
    keys = host.write("keys.txt", "\ufeff# the team\r\nfirst-key\r\n\r\n  second-key \r\n")
    served = serve({"a": "8GiB"}, api_key_file="keys.txt")
    for wrong in ("", "Bearer ", "Bearer first", "Bearer first-keys", "Bearer # the team"):
        served.begin("a", Authorization=wrong).reply().error(401, "invalid_api_key")
    for path in ("/v1/models", "/metrics", "/models/a/x", "/nothing"):
        assert "Authorization: Bearer" in served.get(path).error(401, "invalid_api_key")
    assert (served.get("/health").status, served.journal()) == (200, [])
    for right in ({"Authorization": "bearer first-key"}, {"X_Api_Key": "second-key"}):
        assert "-key" not in json.dumps(served.ask("a", **right)["headers"])
    keys.write_text("third-key")
    served.process.send_signal(signal.SIGHUP)
    eventually(lambda: served.get("/v1/models", X_Api_Key="third-key").status == 200)
    assert served.get("/v1/models", X_Api_Key="first-key").status == 401


def test_without_keys_of_its_own_it_leaves_the_key_to_the_engine(serve):
    seen = serve({"a": "8GiB"}).ask("a", Authorization="Bearer k")
    assert seen["headers"]["Authorization"] == "Bearer k"


def test_slow_and_silent_clients_are_answered_at_the_timeout_and_hold_up_nobody(serve):
    served = serve({"a": "8GiB"}, client_timeout="1s")
    served.ask("a")
    began = time.monotonic()
    stalled = [served.connect(sent) for sent in (b"", HEAD, HEAD + b"Content-Length: 9\r\n\r\n{")]
    trickling = [served.connect(HEAD + sent) for sent in (b"X: ", b"Content-Length: 999\r\n\r\n")]
    while waiting := set(trickling) - set(select.select(trickling, [], [], 0)[0]):
        assert served.ask("a", takes=0.1)
        for connection in waiting:
            connection.sendall(b"x")
    for connection in stalled + trickling:
        assert "(client_timeout)" in reply_on(connection).error(408, "too_slow")
    assert 1 < time.monotonic() - began < 10


def test_a_client_that_never_reads_does_not_keep_its_model_busy(serve):
    served = serve({"a": "50GiB", "b": "50GiB"}, client_timeout="300ms")
    _unread = served.begin("a", stream=300, hold="go")
    served.await_entry("a holds")
    served.touch("go")
    assert served.ask("b")["model"] == "b"


def test_silent_connections_cannot_keep_a_client_out(serve):
    served = serve({"a": "8GiB"}, max_connections=4)
    silent = [served.connect() for _ in range(8)]
    assert served.ask("a")
    reply_on(silent[0]).error(503, "too_many_connections")


def test_a_connection_too_many_is_refused_and_the_others_go_on(serve):
    served = serve({"a": "8GiB"}, max_connections=2)
    held = [served.hold("a"), served.hold("a")]
    reply = reply_on(served.connect())
    assert "2 connections already" in reply.error(503, "too_many_connections")
    assert reply.headers["Retry-After"] == "1"
    served.touch("go")
    assert [call.reply().status for call in held] == [200, 200]


def test_a_request_too_many_for_one_model_is_refused_and_the_others_go_on(serve):
    served = serve({"a": "8GiB", "b": "8GiB"}, max_waiting=2)
    slow = served.touch("a.slow_start")
    calls = [served.begin("a"), served.begin("a")]
    served.await_waiting("a", 2)
    reply = served.begin("a").reply()
    assert "(max_waiting)" in reply.error(503, "too_many_waiting")
    assert reply.headers["Retry-After"] == "5"
    assert served.ask("b")
    slow.unlink()
    assert [call.reply().status for call in calls] == [200, 200]


def test_a_low_limit_on_open_files_lowers_max_connections(serve):
    served = serve({"a": "8GiB"}, ["prlimit", "--nofile=256"])
    assert names(served.log(), "63 connections", "4096")
    _silent = [served.connect() for _ in range(500)]
    assert served.ask("a")
