import pytest

from harness.manager import Manager
from harness.users import share_programs


@pytest.fixture
def systemd(host):
    """Holds the host's socket and hears its daemon, as systemd does."""
    manager = Manager(host.configure("h100", "", "200ms"))
    yield manager
    manager.close()


@pytest.fixture
def shared(host):
    """A host whose programs every user can run."""
    return share_programs(host)
