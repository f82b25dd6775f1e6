import gc
from contextlib import ExitStack

import pytest
import torch

from rfops._ops.plan_cache import BACKENDS, PLAN_CACHE
from tests.helpers.problems import SINGLE


class Device:
    """Runs an operator's methods on NumPy values copied to one back end."""

    def __init__(self, torch_device):
        self.torch_device = torch_device

    def to_tensor(self, array):
        return torch.as_tensor(array, device=self.torch_device)

    def run(self, call, array):
        return call(self.to_tensor(array)).numpy(force=True)

    def get_plan(self, operator, batch_size=1, dtype=torch.complex64):
        return operator.get_plan(batch_size, dtype=dtype, device=self.torch_device)


def _open_device(name, monkeypatch):
    if name == "emulated":
        from tests.backends.cuda.emulation import EmulatedBackend

        monkeypatch.setitem(BACKENDS, "cpu", EmulatedBackend)
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Device("cuda" if name == "cuda" else "cpu")


# Without a GPU, only the tests that request one by name are listed as skipped.
GPU = ["cuda"] * torch.cuda.is_available()


@pytest.fixture(params=["cpu", "emulated", *GPU])
def device(request, monkeypatch):
    """Every back end, with the CUDA kernels also compiled for the host."""
    return _open_device(request.param, monkeypatch)


@pytest.fixture(params=["cpu", *GPU])
def native_device(request, monkeypatch):
    """The back ends that are fast enough for large problems."""
    return _open_device(request.param, monkeypatch)


@pytest.fixture(params=["emulated", *GPU])
def cuda_device(request, monkeypatch):
    """The CUDA back end alone."""
    return _open_device(request.param, monkeypatch)


@pytest.fixture(params=["direct", "range"])
def method(request):
    return request.param


@pytest.fixture
def set_thread_count():
    """Return torch's setter of the thread count, and restore the count afterwards."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture(autouse=True)
def limit_network_threads(request):
    """A network's many small operations would each wait for a thread on the other worker's core."""
    if request.path.parent.name in ("losses", "models", "training"):
        request.getfixturevalue("set_thread_count")(1)
        request.getfixturevalue("monkeypatch").setenv("OMP_NUM_THREADS", "1")  # subprocesses must round alike


@pytest.fixture
def override_plans():
    """Return a function that forces fields of `PlanOverrides` for the operators that the test then builds."""
    with ExitStack() as stack:
        yield lambda **choices: stack.enter_context(PLAN_CACHE.override(**choices))


@pytest.fixture
def fix_tap_count(override_plans):
    """Return a function that forces one tap count for a precision, where a test's subject is not the taps.

    The CPU compiles its range kernels for each tap count, which takes longer than most tests run.
    """
    return lambda dtype=SINGLE: override_plans(tap_count=6 if dtype == SINGLE else 8)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        params = item.callspec.params if hasattr(item, "callspec") else {}
        if "cuda" in map(params.get, ("device", "native_device", "cuda_device")):
            item.add_marker("gpu")
    # Compiling kernels allocates so much that full collections would keep traversing the imported modules.
    gc.freeze()
