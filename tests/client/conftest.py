import pytest

from harness.workers import WORKERS


@pytest.fixture(params=WORKERS)
def start_worker(request, host):
    """Starts a worker of each library in turn. It must end cleanly and in silence."""
    started = []

    def start(patience="30s", **env):
        # grpcio otherwise remarks on each fork that finds a call under way.
        env["GRPC_VERBOSITY"] = "error"
        started.append(host.spawn(*WORKERS[request.param], patience, env=env))
        return started[-1]

    yield start
    for worker in started:
        done = worker.finish()
        assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.fixture
def worker(h100, start_worker):
    return start_worker()


@pytest.fixture
def local(h100, monkeypatch):
    """An H100 host whose daemon this process finds by default."""
    monkeypatch.setenv("GPUADMIT_SOCKET", str(h100.socket))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return h100
