"""Any strides, summed whole or along dimensions."""

import itertools
import random

import pytest
import torch

from cute_vsum import reduce
from tests import oracle
from tests.oracle import (
    PRECISIONS,
    assert_is,
    assert_sum,
    bits,
    fenced,
    numbers,
    random_values,
    small_integers,
)

VIEWS = {
    "transposed": lambda x: x.view(600, 70).t(),
    "channels_last": lambda x: x.view(10, 6, 100, 7).permute(0, 3, 1, 2),
    "stepped": lambda x: x[::3],
    "sliced_rows": lambda x: x.view(60, 700)[:, :-1],
    "sliced_aligned": lambda x: x.view(60, 700)[:, 4:-4],
    "sliced_twice": lambda x: x.view(20, 30, 70)[1:, 2:, 3:],
    "column": lambda x: x.view(600, 70)[:, 5],
    "expanded": lambda x: x[:700].view(1, 700, 1).expand(5, 700, 3),
    "expanded_scalar": lambda x: x[3].expand(50_000),
    "overlapping": lambda x: x.unfold(0, 50, 7),
    "diagonal": lambda x: x.view(200, 210).diagonal(),
    "zero_dimensional": lambda x: x[7],
    "empty": lambda x: x.view(600, 70)[:0, ::2],
}


@pytest.mark.parametrize("view", VIEWS)
@pytest.mark.parametrize(
    ("precision", "strategy"), [("high", "auto"), ("high", "two_pass"), ("fast", "atomic"), ("exact", "auto")]
)
def test_views(device, view, precision, strategy):
    values = small_integers(42_000)
    x = VIEWS[view](fenced(torch.full_like(values, torch.nan).to(device)))
    x.as_strided((42_000,), (1,), 128)[VIEWS[view](torch.arange(42_000)).flatten()] = (
        VIEWS[view](values).flatten().to(device)
    )
    assert_is(reduce(x, precision=precision, strategy=strategy), sum(numbers(VIEWS[view](values)), 0.0))


@pytest.mark.parametrize("precision", ["high", "exact"])
def test_lazy_signs(device, precision):
    z = torch.tensor([1 + 2j, 3 + 5j], device=device)
    assert reduce(z.conj().imag, precision=precision).item() == -7
    assert reduce(z.conj().imag, precision=precision, transform="abs").item() == 7
    assert reduce(z.conj(), precision=precision).item() == 4 - 7j
    assert reduce(z.conj()[None], dim=0, precision=precision).tolist() == [1 - 2j, 3 - 5j]
    assert reduce(z, z.new_empty(()).conj(), precision=precision).item() == 4 + 7j
    assert_is(reduce(torch.zeros_like(z).conj().imag, precision=precision), 0.0)


def random_view(rng, dtype, device):
    shape = [rng.choice([1, 2, 3, 4, 8, 17, 33]) for _ in range(rng.randint(1, 3))]
    shape[rng.randrange(len(shape))] *= rng.choice([1, 1, 7])
    strides, reach = [], 1
    for extent in shape:
        stride = rng.choice([reach, reach, reach, reach + 1, 2 * reach, 0, 1])
        strides.append(stride)
        reach = max(reach, stride * extent)
    size = 1 + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
    storage = fenced(random_values(size, dtype).to(device), rng.choice([0, 0, 1, 3, 6]))
    return storage.as_strided(shape, strides).permute(rng.sample(range(len(shape)), len(shape)))


@pytest.mark.parametrize("seed", range(168))
def test_random_views_dims_and_options(device, seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    dtype = oracle.DTYPES[seed % len(oracle.DTYPES)]
    x = random_view(rng, dtype, device)
    dims = rng.sample(range(x.dim()), rng.randint(1, x.dim())) if seed % 3 else None
    precision, keepdim = rng.choice(PRECISIONS), rng.random() < 0.3
    transform = rng.choice([None, None, "abs", "square"]) if dtype.itemsize < 8 else None

    result = reduce(x, dim=dims, keepdim=keepdim, precision=precision, transform=transform).cpu()

    assert result.shape == torch.empty(x.shape, device="meta").sum(dims, keepdim=keepdim).shape
    dims = dims or list(range(x.dim()))
    rows = x.cpu().movedim(dims, list(range(-len(dims), 0))).reshape(result.numel(), -1)
    for index in rng.sample(range(len(rows)), min(len(rows), 60)):
        for part in (torch.real, torch.imag) if dtype.is_complex else (torch.real,):
            assert_sum(part(result).flatten()[index], numbers(part(rows)[index]), precision, transform)


SHAPES = [
    (3001, 4),
    (700, 32),
    (301, 33),
    (37, 1024),
    (9, 4099),
    (2, 70_000),
    (70_001, 2),
    (5000, 3),
    (6, 130, 40),
]


@pytest.mark.parametrize(
    ("dtype", "precision"),
    [(torch.float32, "high"), (torch.float32, "exact"), (torch.float64, "exact"), (torch.bfloat16, "fast"),
     (torch.int8, "high"), (torch.complex64, "high")],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_rows_columns_and_middles(device, dtype, precision, shape):
    values = small_integers(*shape) * (1 - 2j if dtype.is_complex else 1)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    x = fenced(values.to(dtype).to(device))
    for dim in range(len(shape)):
        assert torch.equal(
            reduce(x, dim=dim, dtype=wide, precision=precision).cpu(), values.to(wide).sum(dim)
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=str)
def test_strided_out(device, dtype):
    values = small_integers(5, 6, 8).to(dtype)
    for dim in range(3):
        expected = values.sum(dim)
        canvas = torch.full((2 * expected.shape[1], expected.shape[0] + 1), 99, dtype=dtype, device=device)
        out = canvas[::2, 1:].t()
        assert reduce(values.to(device), out, dim=dim) is out
        assert torch.equal(out.cpu(), expected)
        assert (canvas == 99).sum() == canvas.numel() - out.numel()


@pytest.mark.parametrize("shape", [(), (0,), (1,), (0, 3), (3, 0), (1, 1), (2, 0, 3)], ids=str)
def test_degenerate_shapes_follow_torch(device, shape):
    x = small_integers(*shape)
    for dim, keepdim in itertools.product([None, (), -1, 0, tuple(range(len(shape)))], [False, True]):
        assert torch.equal(reduce(x.to(device), dim=dim, keepdim=keepdim).cpu(), x.sum(dim, keepdim=keepdim))


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float64, {}), (torch.float64, {"transform": "square"}), (torch.float32, {"precision": "fast"}),
     (torch.bfloat16, {"precision": "fast", "dtype": torch.float32}), (torch.complex128, {})],
    ids=str,
)  # fmt: skip
@pytest.mark.parametrize("length", [3, 8, 100, 1023, 4096, 50_257, 300_000])
def test_rows_are_batch_invariant(device, dtype, options, length):
    rows = (
        (torch.randn(5, length, dtype=torch.float64) * 2.0 ** torch.randint(-20, 20, (5, length)))
        .to(dtype)
        .to(device)
    )
    together = reduce(rows, dim=-1, **options)
    for offset, row in enumerate(rows):
        assert bits(reduce(fenced(row, offset), dim=-1, **options)) == bits(together[offset])
    crowd = fenced(rows.repeat(min(200, 2**20 // rows.numel() + 1), 1, 1), 1)
    assert bits(reduce(crowd, dim=-1, **options)) == bits(together) * len(crowd)


def test_views_of_one_shape_do_not_share_a_plan(device):
    buffer = small_integers(40 * 64 + 1).to(device)
    aligned, shifted = buffer[:-1].view(40, 64), buffer[1:].view(40, 64)
    for x in 2 * [aligned, shifted, buffer[:-1].view(64, 40).t(), torch._neg_view(aligned)]:
        assert reduce(x, dim=1).tolist() == [sum(row) for row in x.resolve_neg().tolist()]
