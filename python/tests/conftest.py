import os
import signal
import warnings

import pytest
from hypothesis import HealthCheck, settings

import gpuferry
from c_programs import fake_driver

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

# A shell's background job inherits an ignored SIGINT, and gpuferry leaves ignored signals alone.
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGTERM, signal.SIG_DFL)

with warnings.catch_warnings():
    warnings.simplefilter("ignore", gpuferry.NoGpuWarning)
    ON_GPU = gpuferry.get_device().ordinal is not None


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cpu" if ON_GPU else "gpu"):
            item.add_marker(pytest.mark.skip(f"needs {'the CPU device' if ON_GPU else 'a GPU'}"))


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    """The variables that give a program the real driver, or else a fake one with two GPUs."""
    return {} if ON_GPU else fake_driver(tmp_path_factory.mktemp("driver")) | {"FAKE_GPUS": "2"}


@pytest.fixture(scope="session")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="session")
def jax():
    return pytest.importorskip("jax")


@pytest.fixture(scope="session")
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture(
    scope="session",
    params=[
        pytest.param("numpy", marks=pytest.mark.cpu),
        "torch",
        pytest.param("cupy", marks=pytest.mark.gpu),
        "jax",
    ],
)
def using(request):
    """Each library that works on this device."""
    pytest.importorskip(request.param)
    return request.param


@pytest.fixture
def own_device():
    """Opens the default device with pools of its own, and makes that the default."""

    def open_with(**settings):
        gpuferry.set_device(gpuferry.Device(gpuferry.get_device(), workers=2, **settings))
        return gpuferry.get_device()

    yield open_with
    gpuferry.trim()
    gpuferry.set_device(None)
