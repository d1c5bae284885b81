import pytest

from harness.limit import Job


@pytest.fixture(params=["dlsym", "lookup"])
def job(request, h100):
    """A grant of 10 GiB whose process has a context, by each route to the driver."""
    job = Job(h100, request.param)
    job.first("use(0)")
    return job


@pytest.fixture
def cuda(job):
    return job.first
