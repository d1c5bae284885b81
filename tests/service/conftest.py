import pytest

from harness.manager import Manager


@pytest.fixture
def systemd(host):
    """Holds the host's socket and hears its daemon, as systemd does."""
    manager = Manager(host.configure("h100", "", "200ms"))
    yield manager
    manager.close()
