import pytest

from harness.commands import Health


@pytest.fixture
def health():
    """A health route that answers 503 until its `status` is set."""
    with Health() as server:
        yield server
