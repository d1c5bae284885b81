"""Tests against programs that were written elsewhere: `scripts/test --real`.

The engines are CPU builds and the GPUs are simulated. So these tests show that the programs work
with gpuadmit and accept its settings, and not that those settings hold on a GPU.
"""

import pytest

from harness.installs import conda_environment, gguf_model
from harness.namespaces import loopback_only
from harness.paths import put_on_path


@pytest.fixture
def offline(host):
    """The prefix for every such program, and for whatever talks to it."""
    return loopback_only(host)


@pytest.fixture(scope="session")
def model():
    return gguf_model("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def install(host):
    """Puts an environment of conda-forge's packages on the host's PATH."""
    return lambda name, *packages: put_on_path(host, conda_environment(name, *packages))
