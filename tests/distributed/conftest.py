import dask
import pytest
from distributed import Client, LocalCluster


@pytest.fixture(autouse=True)
def _in_this_thread(request):
    """Tests that ask for no cluster run on Dask's synchronous scheduler."""
    with dask.config.set(scheduler="sync" if "client" not in request.fixturenames else None):
        yield


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes on the loopback interface."""
    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with LocalCluster(**settings, dashboard_address="127.0.0.1:0", silence_logs=50) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client
