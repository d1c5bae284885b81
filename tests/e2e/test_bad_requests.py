"""A wrong flag or request gets one message that names the cause, and changes nothing."""

import pytest

from harness import GiB, Host, rpc_error

MOST = 2**64 - 1


@pytest.fixture(scope="module")
def running():
    host = Host().start("8xh100")
    yield host
    host.close()


@pytest.fixture
def host(running):
    yield running
    assert running.grants() == running.waiters() == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("acquire", "--mem"),
        ("acquire --mem 0", "--mem"),
        ("acquire --mem=-1GiB", "--mem"),
        ("acquire --mem NaN", "--mem"),
        ("acquire --mem 99999999999999999999GiB", "--mem"),
        ("acquire --mem 20", "unit"),
        ("acquire --mem 20GiB..10GiB", "larger size first"),
        ("acquire --mem 1GiB --gpus 0", "--gpus"),
        ("acquire --mem 1GiB --wait 5", "--wait"),
        ("acquire --mem 1GiB --ttl 0s", "--ttl"),
        ("acquire --mem 1GiB --priority 1e99", "--priority"),
        ("acquire --mem 1GiB --min-capability hopper", "--min-capability"),
        ("acquire --mem 1GiB --device 8", '"8"'),
        ("acquire --mem 1GiB --device GPU-a", "GPU-a"),
        ("acquire --mem 1GiB --pid 4194304", "pid"),
        ("acquire --mem 1GiB --colour", "--colour"),
        ("aquire", "acquire"),
        ("release banana", "banana"),
        ("resize 1-1 0", "SIZE"),
        ("records GPU-ffff", "GPU-ffff"),
        ("drain 9", '"9"'),
    ],
)
def test_the_cli_names_what_is_wrong(host, words, cause):
    done = host.cli(*words.split(), status=2)
    assert (done.stdout, len(done.stderr.splitlines())) == ("", 1)
    assert cause in done.stderr


def test_a_grant_that_never_was_is_an_error_and_no_mistake_of_usage(host):
    done = host.cli("release", "1-999", status=1)
    assert (done.stdout, len(done.stderr.splitlines()), "1-999" in done.stderr) == ("", 1, True)


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"bytes": 0}, "bytes"),
        ({"max_bytes": GiB - 1}, "max_bytes"),
        ({"devices": ["GPU-ffff"]}, "devices"),
        ({"devices": [""]}, "devices"),
        ({"min_capability": "nine"}, "min_capability"),
        ({"gpu_count": 0}, "gpu_count"),
        ({"streams": 0}, "streams"),
        ({"processes": 2**32 - 1}, "processes"),
        ({"label": "x" * 257}, "label"),
        ({"request_id": "x" * 129}, "request_id"),
        ({"pid": 0}, "pid"),
        ({"ttl_ms": 0}, "ttl_ms"),
        ({"lease_only": True}, "ttl_ms"),
        ({"lease_only": True, "ttl_ms": 1000, "pid": 1}, "pid"),
        ({"gate": True, "gate_timeout_ms": 0}, "gate_timeout_ms"),
    ],
)
def test_the_api_names_the_field(host, fields, name):
    with rpc_error("INVALID_ARGUMENT", name):
        host.api.Acquire(**({"bytes": GiB} | fields))


@pytest.mark.parametrize(
    "fields",
    [
        {"bytes": MOST},
        {"bytes": MOST, "gpu_count": 8, "wait_ms": MOST},
        {"bytes": GiB, "processes": 4096},
        {"bytes": GiB, "streams": 2**32 - 1},
        {"bytes": GiB, "gpu_count": 2**32 - 1},
    ],
)
def test_the_largest_numbers_do_not_wrap_around(host, fields):
    refusal = host.api.Acquire(**fields).refusal
    assert refusal.reason == refusal.NEVER_FITS


@pytest.mark.parametrize("method", ["ListRecords", "ListGrants", "ListEvents"])
def test_a_made_up_page_token_is_refused(host, method):
    with rpc_error("INVALID_ARGUMENT", "page_token"):
        getattr(host.api, method)(page_token="banana")


def test_without_a_daemon_the_cli_names_the_socket(host):
    missing = host.folder / "missing"
    assert str(missing) in host.cli("status", "--socket", missing, status=5).stderr
    assert host.json("status", "--socket", missing, status=5)["error"]["exit_status"] == 5
