import pytest
import torch
from hypothesis import settings

from composer_fx.fx.tracing import enable_strict_mode

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # tests run in one process per core


def pytest_addoption(parser):
    parser.addoption("--all-architectures", action="store_true", help="run tests/architectures on the whole catalog")


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def fail_on_unexpected_fallback():
    """Also lints each graph after each pass."""
    with enable_strict_mode():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("torchscript") and not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no TorchScript")
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
