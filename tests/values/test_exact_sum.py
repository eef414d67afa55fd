"""ExactSum in one process."""

import io
import math
import pickle
from fractions import Fraction

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor

from cute_vsum import ExactSum
from cute_vsum.runtime.lists import Piece
from tests import hostile
from tests.oracle import FLOAT8S, FLOATS, assert_is, assert_sum, numbers, random_bits, rounded
from tests.processes import ROOT
from tests.tracers import tracers_of


def words(total):
    return total.state_dict()["words"].tolist()


def value_of(stored):
    limbs = stored["words"].tolist()[:68]
    return sum(limb * Fraction(2) ** (32 * index - 1078) for index, limb in enumerate(limbs))


def test_mixed_types_and_views(device):
    pieces = [random_bits(9001, dtype) for dtype in FLOATS[1:] + FLOAT8S]
    pieces += [torch.randn(30, 7, dtype=torch.float64)[:, 1:] * 1e30, torch.arange(5), torch.empty(0)]
    total, values = ExactSum(device), []
    assert_is(total.result(), 0.0)
    for piece in pieces:
        assert total.add(piece.to(device)) is total
        values += numbers(piece)
        assert_sum(total.result(), values, "exact")


@pytest.mark.parametrize("result", FLOATS, ids=str)
def test_result_is_correctly_rounded(device, result):
    for values in list(hostile.near_ties(result))[:80]:
        total = ExactSum(device).add(*torch.tensor(values, dtype=torch.float64, device=device))
        rounded_total = total.result(result)
        assert (rounded_total.shape, rounded_total.device.type) == ((), device.type)
        assert_sum(rounded_total, values, "exact")


def test_state_depends_only_on_the_values(device):
    x = random_bits(50_000, torch.float64)
    first, *others = x[torch.randperm(len(x))].split([1, 20_000, 0, 29_999])
    merged = ExactSum(device).add(*(piece.to(device) for piece in others)).merge(ExactSum("cpu").add(first))
    assert words(merged) == words(ExactSum("cpu").add(x)) == words(ExactSum("cpu").merge(merged))


@pytest.mark.parametrize("transform", [None, "abs", "square"])
def test_terms(device, transform):
    x, weights, mask = (
        random_bits(3000, torch.float32),
        random_bits(1000, torch.float32),
        torch.rand(1000) < 0.7,
    )
    x = x.view(3, 1000)
    function = {None: lambda value: value, "abs": abs, "square": lambda value: value * value}[transform]
    terms = [[function(Fraction(value)) for value in row] for row in x.tolist()]
    x[0, 0], terms[0][0] = math.nan, 0
    x, on_device = x.to(device), {"weights": weights.to(device), "where": mask.to(device)}
    for names in ([], ["where"], ["weights"], ["weights", "where"]):
        factors = (weights if "weights" in names else torch.ones(1000)) * (mask if "where" in names else 1)
        expected = sum(
            term * Fraction(w) for row in terms for term, w in zip(row, factors.tolist(), strict=True)
        )
        for _ in range(3):  # cold and warm
            total = ExactSum(device)
            total.add(
                x[:2], x[2], transform=transform, ignore_nan=True, **{name: on_device[name] for name in names}
            )
            assert value_of(total.state_dict()) == expected


def test_reset_and_to(device):
    total = ExactSum("cpu").add(torch.tensor([math.nan]))
    assert total.reset() is total
    assert_is(total.result(), 0.0)
    with torch.inference_mode():
        assert total.add(torch.tensor([2.0**100, 1])).to(device) is total
    assert total.device.type == device.type
    assert total.add(torch.tensor(-(2.0**100), device=device)).to("cpu").result().item() == 1


def test_a_subclass_is_added_through_its_own_dispatch(device):
    x = torch.ones(3, device=device)
    assert ExactSum(device).add(AsyncCollectiveTensor(x), x).result().item() == 6
    with pytest.raises(ValueError, match="71 elements"):
        torch.ops.cute_vsum.round_state(x.long(), torch.float32)


def test_lazy_negation_and_special_values(device):
    z = torch.tensor([1 + 2j, 3 + 5j], device=device)
    total = ExactSum(device).add(z.conj().imag)
    assert total.result().item() == -7
    z.imag[0] = math.inf
    assert_is(total.add(z.conj().imag).result(), -math.inf)
    assert_is(total.merge(ExactSum(device).add(z.imag)).result(), math.nan)


@pytest.mark.parametrize("sign", [1, -1])
def test_capacity_and_overflow(device, sign):
    largest = torch.tensor([sign * torch.finfo(torch.float64).max], dtype=torch.float64, device=device)
    up, down = ExactSum(device).add(largest), ExactSum(device).add(-largest)
    for _ in range(72):
        up.merge(up)
        down.merge(down)
    assert_is(up.result(), sign * math.inf)
    assert ExactSum(device).add(torch.ones(3, device=device)).merge(up).merge(down).result().item() == 3
    for _ in range(70):
        up.merge(up)
        down.merge(down)
    assert_is(up.merge(down).result(), math.nan)


def test_adds_in_and_after_inference_mode_and_without_gradients(device):
    x = torch.ones(3, device=device, requires_grad=True)
    with torch.inference_mode():
        total = ExactSum(device).add(x)
    result = total.add(x).merge(total).result()
    assert (result.item(), result.requires_grad) == (12, False)


@pytest.mark.filterwarnings("ignore:.torch.jit.")
def test_a_tracer_is_refused_and_a_transform_sees_a_constant(device):
    x = torch.ones(3, device=device)
    total = ExactSum(device).add(x)
    for function in (lambda x: x * total.result(), lambda x: [total.add(x), x][1]):
        for trace in tracers_of(function):
            with pytest.raises(RuntimeError, match="cannot be traced"):
                trace(x)
    with FakeTensorMode(), pytest.raises(RuntimeError, match="fake tensors"):
        total.result()
    assert torch.func.grad(lambda scale: scale * total.result())(x[0]).item() == 3


def test_survives_saving(device):
    x = random_bits(100, torch.float32)
    total = ExactSum(device).add(x.to(device))
    state = total.state_dict()
    total.add(x.to(device))
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    total.load_state_dict(torch.load(file, weights_only=True, map_location=device))
    assert_sum(total.add(x[:9].to(device)).result(), numbers(x) + numbers(x[:9]), "exact")


def test_opens_the_stored_sample_of_format_1(device):
    """The sample holds -1e300 + 0.1 + 2**-1074. It must never be written again."""
    stored = torch.load(ROOT / "tests/data/exact_sum_v1.pt", weights_only=True)
    value = value_of(stored)
    assert value == Fraction(-1e300) + Fraction(0.1) + Fraction(hostile.TINY)
    total = ExactSum(device)
    total.load_state_dict(stored)
    assert total.result().item() == rounded(value, torch.float64)
    total.add(torch.tensor([1e300, -0.1], dtype=torch.float64, device=device))
    assert total.result().item() == hostile.TINY


def test_opens_the_stored_pickle_of_the_first_release():
    """It holds 2**900 - 3.25 + 2**-1000. It must never be written again."""
    total = pickle.loads((ROOT / "tests/data/exact_sum_v1.pickle").read_bytes())
    for term in (2.0**900, -3.25, 2.0**-1000):
        assert total.result().item() == term
        total.add(torch.tensor(-term, dtype=torch.float64))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.update(version=2), "upgrade cute_vsum"),
        (lambda s: s.update(version="1"), "not a format version"),
        (lambda s: s.pop("checksum"), "its keys"),
        (lambda s: s.update(words=s["words"][1:]), "int64 tensor of 71"),
        (lambda s: s.update(words=s["words"].double()), "int64 tensor of 71"),
        (lambda s: s.update(words=None), "int64 tensor of 71"),
        (lambda s: s["words"][40].add_(1), "checksum"),
    ],
)
def test_a_bad_state_changes_nothing(device, change, message):
    state = ExactSum("cpu").add(torch.ones(2)).state_dict()
    change(state)
    total = ExactSum(device).add(torch.ones(5, device=device))
    with pytest.raises(ValueError, match=message):
        total.load_state_dict(state)
    assert total.result().item() == 5


def test_bad_arguments_change_nothing(device):
    x = torch.ones(5, device=device)
    total = ExactSum(device).add(x)
    for error, message, call in (
        (TypeError, r"tensors\[1\] is torch.complex64", lambda: total.add(x, x * 1j)),
        (TypeError, "must be a torch.Tensor", lambda: total.add([1.0])),
        (ValueError, "is on meta", lambda: total.add(x.to("meta"))),
        (ValueError, r"at most 2\*\*40", lambda: total.add(x, x[0].expand(2**41))),
        (TypeError, "use add for tensors", lambda: total.merge(x)),
        (TypeError, "dtype must be", lambda: total.result(torch.int64)),
        (TypeError, "state_dict", lambda: total.load_state_dict(x)),
        (RuntimeError, "init_process_group", total.all_reduce),
        (ValueError, "not on meta", lambda: ExactSum("meta")),
        (ValueError, "not on meta", lambda: total.to("meta")),
        (ValueError, "transform must be", lambda: total.add(x, transform="cube")),
        (TypeError, "ignore_nan must be", lambda: total.add(x, ignore_nan=1)),
        (TypeError, "where must be a bool", lambda: total.add(x, where=x)),
        (ValueError, "does not broadcast", lambda: total.add(x, x[:3], weights=x)),
        (ValueError, "exact squares", lambda: total.add(x, x.double(), transform="square")),
        (ValueError, r"at most 2\*\*40", lambda: total.add(x, x[0].expand(2**41), weights=x[0])),
    ):
        with pytest.raises(error, match=message):
            call()
    assert total.result().item() == 5


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
def test_a_failure_between_two_types_adds_neither(device, monkeypatch, error):
    total, write = ExactSum(device).add(torch.ones(3, device=device)), Piece.write

    def fail_on_float64(piece, *arguments):
        if piece._typed.problem.operands == ("float64",):
            raise error
        write(piece, *arguments)

    monkeypatch.setattr(Piece, "write", fail_on_float64)
    with pytest.raises(error):
        total.add(torch.ones(5, device=device), torch.ones(7, dtype=torch.float64, device=device))
    assert total.result().item() == 3
