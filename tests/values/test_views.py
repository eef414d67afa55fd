"""Any strides, summed whole or along dimensions."""

import itertools

import pytest
import torch

from cute_vsum import mean, norm, reduce
from tests.oracle import STRATEGIES, assert_is, bits, fenced, numbers, small_integers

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
def test_conjugate_and_negative_bits(device, precision):
    z = torch.tensor([1 + 2j, 3 + 5j], device=device)
    assert reduce(z.conj().imag, precision=precision).item() == -7
    assert reduce(z.conj().imag, precision=precision, transform="abs").item() == 7
    assert reduce(z.conj(), precision=precision).item() == 4 - 7j
    assert reduce(z.conj()[None], dim=0, precision=precision).tolist() == [1 - 2j, 3 - 5j]
    assert reduce(z, z.new_empty(()).conj(), precision=precision).item() == 4 + 7j
    assert_is(reduce(torch.zeros_like(z).conj().imag, precision=precision), 0.0)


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


@pytest.mark.parametrize("shape", [(48, 190, 333), (3, 4, 5, 6), (700, 1, 16), (2, 512, 1024)], ids=str)
def test_any_trailing_dims_are_batch_invariant(device, shape):
    x = (torch.randn(shape, dtype=torch.float64) * 2.0 ** torch.randint(-20, 20, shape)).to(device)
    dims = tuple(range(1 - len(shape), 0))
    for function in (reduce, mean, norm):
        together = function(x, dim=dims)
        for index in (0, len(x) - 1):
            for sample in (x[index], x[index : index + 1], fenced(x[index], 1)):
                assert bits(function(sample, dim=dims)) == bits(together[index])


@pytest.mark.parametrize("option", ["where", "weights"])
@pytest.mark.parametrize("shape", [(64, 100, 1), (64, 1, 96), (100, 1)], ids=str)
def test_a_broadcast_operand_keeps_rows_batch_invariant(device, option, shape):
    x, operand = torch.randn(64, 100, 96, dtype=torch.float64).to(device), torch.randn(shape).to(device)
    operand = (operand > -1 if option == "where" else operand).expand(x.shape)
    together = reduce(x, dim=(1, 2), **{option: operand})
    for index in range(0, 64, 9):
        assert bits(reduce(x[index], dim=(0, 1), **{option: operand[index]})) == bits(together[index])


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_finishes_a_strided_total(device, strategy):
    assert reduce(torch.ones(8200, device=device)[::2], strategy=strategy).item() == 4100
    z = torch.ones(256, dtype=torch.complex64, device=device)
    assert reduce(z[::2], z.new_zeros(()), strategy=strategy).item() == 128
