import os

import pytest

from harness.users import share_programs


@pytest.fixture
def shared(host):
    """A host whose programs every user can run."""
    if os.geteuid() != 0:
        pytest.skip("only root can become another user")
    return share_programs(host)
