import pytest

from harness.served import Served


@pytest.fixture
def served(host):
    """A `gpuadmit serve` that has not been started, on a host whose daemon has not been either."""
    served = Served(host)
    yield served
    served.close()


@pytest.fixture
def serve(h100, served):
    """Starts it on one idle H100."""
    return served.start
