import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail the GPU tests if there is no GPU")


def pytest_report_header():
    if torch.cuda.is_available():
        return f"GPU tests run on {torch.cuda.get_device_name()}"
    return "no CUDA device: the CPU path runs, kernels are only compiled, and GPU tests skip"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        if item.config.getoption("--require-gpu"):
            pytest.fail("--require-gpu was given, and torch finds no CUDA device")
        pytest.skip("torch finds no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
