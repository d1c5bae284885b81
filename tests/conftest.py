import os
import signal

import pytest

# gRPC's fork handlers start threads in a child, which can abort it before it gets to its exec.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
pytest.register_assert_rewrite("harness")

from harness import Host  # noqa: E402
from harness.users import share_programs  # noqa: E402


def pytest_configure():
    # Under `nohup` or `&` these are ignored, and the programs under test would inherit that.
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption("--crash-rounds", type=int, default=50, help="kills in the crash test")


@pytest.fixture
def host():
    """A simulated host whose daemon has not been started."""
    host = Host()
    yield host
    host.close()


@pytest.fixture
def h100(host):
    """A host with one idle H100, whose daemon runs with the defaults."""
    return host.start("h100")


@pytest.fixture
def shared(host):
    """A host whose programs every user can run."""
    if os.geteuid() != 0:
        pytest.skip("only root can become another user")
    return share_programs(host)
