"""The sums for which torch has only atomics, with random options, against torch's float64 on the CPU."""

import math
import random
from fractions import Fraction
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from cute_vsum.bench import networks
from cute_vsum.bench.suites.models import deterministic
from tests.resamplings import DRAWS, gradients

TOLERANCES = {torch.float64: 1e-12, torch.float32: 2e-5, torch.bfloat16: 2**-8, torch.float16: 2**-10}


@pytest.mark.parametrize("name", DRAWS)
def test_random_calls(override, device, name):
    for seed in range(80 if device.type == "cpu" else 12):
        rng = random.Random(seed)
        dtype, precision = rng.choice([*TOLERANCES]), rng.choice(["high", "fast", "exact"])
        function, inputs = DRAWS[name](rng)
        if (
            name == "interpolate" and dtype.itemsize == 2 and device.type == "cpu"
        ):  # which cannot antialias them
            dtype = torch.float32
        inputs = [own.to(dtype) for own in inputs]
        expected = gradients(function, [own.double() for own in inputs])
        with override(precision=precision, strict=True, only="unrepeatable") as scope:
            found = gradients(function, [own.to(device) for own in inputs])
        assert scope.taken, seed
        for ours, torchs in list(zip(found, expected, strict=True))[name != "nll" :]:
            slack = TOLERANCES[dtype] * max([1, *torchs.nan_to_num(0).abs().flatten().tolist()])
            slack *= 4 if name == "nll" else 1  # its gradient is torch's, in the narrow type
            torch.testing.assert_close(ours.cpu().double(), torchs, rtol=0, atol=slack, equal_nan=True)


@pytest.mark.parametrize("name", DRAWS)
def test_in_deterministic_mode(override, device, name):
    for seed in range(4):
        function, inputs = DRAWS[name](random.Random(seed))
        expected = gradients(function, inputs)
        with override(strict=True), deterministic():
            found = gradients(function, [own.to(device) for own in inputs])
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True, check_device=False)


def test_a_sum_is_rounded_once(override, device):
    terms = torch.tensor([2.0**40, 1, 2.0**-24, 2.0**-80, -(2.0**40)], device=device).view(1, 1, 1, 5)
    pixel = torch.zeros(1, 1, 1, 1, device=device, requires_grad=True)
    expected = torch.tensor(float(sum(map(Fraction, terms.flatten().tolist()))) + 2.0**-40).item()
    with override(precision="exact"):
        for result in (
            F.interpolate(pixel, (1, 5), mode="bilinear", align_corners=True),
            F.adaptive_avg_pool2d(pixel, (1, 5)),
            F.grid_sample(pixel, pixel.new_zeros(1, 1, 5, 2), align_corners=True),
            F.embedding_bag(pixel.new_zeros(5, 1).long(), pixel[0, 0], mode="max").view_as(terms),
        ):
            assert torch.autograd.grad(result, pixel, terms)[0].item() == expected
        assert F.nll_loss(-terms, terms[0].long() * 0, reduction="sum").item() == expected


@pytest.mark.parametrize("mode", ["bilinear", "nearest", "bicubic"])
def test_a_point_that_is_not_finite_reaches_no_pixel(override, device, mode):
    grid = torch.tensor([[[[math.nan, 0], [0, math.inf], [1e30, -1e30], [0, 0]]]], device=device)
    image = torch.ones(1, 2, 3, 3, device=device, requires_grad=True)
    with override():
        F.grid_sample(image, grid, mode, align_corners=False).sum().backward()
    assert image.grad.flatten().tolist() == [0, 0, 0, 0, 1, 0, 0, 0, 0] * 2


@pytest.mark.parametrize("aligns", [False, True])
def test_the_gradient_goes_to_the_pixel_that_was_read(override, device, aligns):
    """Every point lies, within rounding, halfway between two pixels."""
    image = torch.arange(77.0, device=device).view(1, 1, 1, 77).requires_grad_()
    across = (torch.arange(76, device=device) + (0.5 if aligns else 1)) * (2 / (77 - aligns)) - 1
    with override():
        read = F.grid_sample(image, F.pad(across.view(1, 1, 76, 1), (0, 1)), "nearest", align_corners=aligns)
        read.sum().backward()
    assert image.grad.flatten().tolist() == torch.bincount(read.flatten().long(), minlength=77).tolist()


def test_a_segmentation_network_trains_to_the_same_bits(override, device):
    def train():
        torch.manual_seed(0)
        module, loss = networks.segmentation(device, side=48)
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for _ in range(2):
            loss().backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(module.parameters())

    with override(only="unrepeatable") as scope, torch.backends.cudnn.flags(enabled=True, deterministic=True):
        assert torch.equal(train(), train())
    assert set(scope.taken) == {"interpolate_backward", "adaptive_avg_pool_backward", "nll_loss2d"}


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("scales", [(1.05, 2.5), (0.5, 1.1), (1.1, 1.1)])
def test_a_scale_that_leaves_a_side_as_it_is(override, device, scales, mode, antialias):
    x = torch.randn(1, 1, 5, 8, dtype=torch.float64, device=device, requires_grad=True)
    resized = partial(F.interpolate, scale_factor=scales, mode=mode, antialias=antialias)
    with override():
        assert torch.autograd.gradcheck(resized, x, fast_mode=True)
