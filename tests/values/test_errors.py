"""Bad input gets our own message, cold and warm, and nothing is written."""

import numpy as np
import pytest
import torch
from torch.nested import as_nested_tensor

from cute_vsum import ExactSum, mean, norm, reduce, reduce_all
from cute_vsum.plan.superaccumulator import STATE_WORDS
from cute_vsum.runtime.lists import LONG_LIST
from tests.caches import CALLS_TO_WARM, forget, warm


def resized(x, size=0):
    """Return a view like `x`, of storage that has since been freed or shrunk, as FSDP leaves it."""
    flat = x.new_ones(1024 + x.numel())
    view = flat[1024:].view(x.shape)
    flat.untyped_storage().resize_(size)
    return view


def misaligned(x):
    storage = x.new_zeros(x.numel() + 1).untyped_storage()
    return x.new_empty(0).set_(storage[1 : 1 + x.nbytes], 0, x.shape, x.stride())


def in_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


BAD_TENSORS = [
    (TypeError, "must be a torch.Tensor, not float; see torch.as_tensor", lambda x: 1.0),
    (TypeError, "not ndarray; see torch.from_dlpack", lambda x: np.ones(x.shape)),
    (TypeError, "only strided", lambda x: x.to_sparse()),
    (TypeError, "is nested", lambda x: as_nested_tensor([x], layout=torch.jagged)),
    (TypeError, "is nested", lambda x: as_nested_tensor([x])),
    (TypeError, "unsupported dtype", lambda x: x.new_empty(x.shape, dtype=torch.float8_e4m3fnuz)),
    (ValueError, "is on (meta|cpu|cuda)", lambda x: x.to("meta")),
    (RuntimeError, "has no memory", resized),
    (RuntimeError, "has no memory", lambda x: resized(x, (1023 + x.numel()) * x.element_size())),
    (ValueError, "multiple of its element size", misaligned),
]
# Where a tensor can stand. Each takes the input, `out`, and what spoils the tensor.
PLACES = {
    "tensor": lambda x, out, spoil: reduce(spoil(x), out),
    "tensor alone": lambda x, out, spoil: reduce(spoil(x)),
    "out": lambda x, out, spoil: reduce(x, spoil(out)),
    "weights": lambda x, out, spoil: reduce(x, out, weights=spoil(x.clone())),
    "where": lambda x, out, spoil: mean(x, out, where=spoil(x > 0)),
    "listed": lambda x, out, spoil: reduce_all([x, spoil(x.clone()), x.clone()], out),
    "a list's out": lambda x, out, spoil: reduce_all([x, x.clone()], spoil(out)),
    "added": lambda x, out, spoil: ExactSum(x.device).add(x, spoil(x.clone())),
}

BAD_CALLS = [
    (TypeError, "give dimensions by name: dim=1", lambda x, out: reduce(x, 1)),
    (TypeError, "give the order by name: ord=2", lambda x, out: norm(x, 2)),
    (TypeError, "not list; reduce_all sums several", lambda x, out: reduce([x, x])),
    (ValueError, "out must have one element", lambda x, out: reduce(x, out.expand(2))),
    (ValueError, r"out must have shape \(3,\)", lambda x, out: reduce(x, out, dim=0)),
    (ValueError, r"out must have shape \(2,\)", lambda x, out: reduce_all([x, x], out, each=True)),
    (ValueError, "share memory", lambda x, out: reduce(x, out.expand(3), dim=0)),
    (ValueError, "share memory", lambda x, out: norm([x, x], out.expand(2), each=True)),
    (ValueError, "overlaps tensor", lambda x, out: reduce(x, x[0, :1])),
    (ValueError, "overlaps tensor", lambda x, out: reduce(x[:, ::2], x[:, 2], dim=1)),
    (ValueError, "overlaps weights", lambda x, out: reduce(x, out, weights=out)),
    (ValueError, r"overlaps tensors\[1\]", lambda x, out: reduce_all([x, out], out)),
    (RuntimeError, "inference mode", lambda x, out: reduce(x, in_inference_mode(out))),
    (TypeError, "would truncate", lambda x, out: reduce(x, out.view(torch.int32))),
    (TypeError, "weights is float32", lambda x, out: reduce(x.int(), out.view(torch.int32), weights=x)),
    (TypeError, "imaginary part", lambda x, out: reduce(x * 1j, out)),
    (TypeError, "disagrees with out", lambda x, out: reduce(x, out, dtype=torch.float64)),
    (TypeError, "must be a torch.dtype", lambda x, out: reduce(x, dtype="float32")),
    (TypeError, "cannot hold a sum", lambda x, out: reduce(x, dtype=torch.float8_e5m2)),
    (TypeError, "cannot hold a mean", lambda x, out: mean(x.int(), out.view(torch.int32))),
    (TypeError, "or a norm", lambda x, out: norm(x.int(), ord=1, dtype=torch.int64)),
    (ValueError, "one of 'high', 'fast', 'exact'", lambda x, out: reduce(x, out, precision="low")),
    (ValueError, "strategy must be one of", lambda x, out: reduce(x, out, strategy=["auto"])),
    (ValueError, "transform must be one of", lambda x, out: reduce(x, out, transform="cube")),
    (ValueError, "only 'auto' is allowed", lambda x, out: reduce(x, dim=0, strategy="atomic")),
    (ValueError, "real types only", lambda x, out: reduce(x * 1j, transform="abs")),
    (ValueError, "real types only", lambda x, out: norm(x * 1j, out, ord=1)),
    (ValueError, "32 bits", lambda x, out: reduce(x.double(), out, precision="exact", transform="square")),
    (ValueError, "32 bits", lambda x, out: reduce(x, out, precision="exact", weights=x.double())),
    (ValueError, "32 bits", lambda x, out: norm([x, x.double()], out, precision="exact")),
    (IndexError, r"range of \[-2, 1\], but got 2", lambda x, out: reduce(x, dim=2)),
    (IndexError, r"range of \[-2, 1\], but got 2", lambda x, out: norm(x * 1j, dim=2)),
    (RuntimeError, "appears multiple times", lambda x, out: reduce(x, dim=(1, -1))),
    (TypeError, "dim must be an int", lambda x, out: reduce(x, dim=1.0)),
    (TypeError, "dim must be an int", lambda x, out: reduce(x, dim=True)),
    (TypeError, "dim must be an int", lambda x, out: reduce(x, dim=(True,))),
    (TypeError, "keepdim must be", lambda x, out: reduce(x, dim=1, keepdim=1)),
    (TypeError, "ignore_nan must be", lambda x, out: reduce(x, out, ignore_nan=0)),
    (TypeError, "each must be", lambda x, out: reduce_all([x, x], out, each=0)),
    (TypeError, "empty must be a real number", lambda x, out: mean(x, out, empty=None)),
    (ValueError, "ord must be 1 or 2", lambda x, out: norm(x, out, ord=3)),
    (ValueError, "ord must be 1 or 2", lambda x, out: norm(x, out, ord=True)),
    (ValueError, "for one tensor", lambda x, out: norm([x, x], out, dim=0)),
    (TypeError, "where must be a bool", lambda x, out: reduce(x, out, where=x)),
    (TypeError, "weights must be real", lambda x, out: reduce(x, weights=x * 1j)),
    (ValueError, "does not broadcast", lambda x, out: reduce(x, out, where=x[:, 0] > 0)),
    (ValueError, "does not broadcast", lambda x, out: mean(x, out, weights=x[None])),
    (RuntimeError, "automatic differentiation", lambda x, out: reduce(x.clone().requires_grad_(), out)),
    (RuntimeError, "differentiation", lambda x, out: reduce(x, out, weights=x.clone().requires_grad_())),
    (ValueError, r"at most 2\*\*40", lambda x, out: reduce(x[0, 0].expand(2**41), out, precision="exact")),
    (ValueError, r"at most 2\*\*48", lambda x, out: reduce(x[0, 0].expand(2**50), out)),
    (ValueError, r"at most 2\*\*48", lambda x, out: reduce_all([x, x[0, 0].expand(2**50)], out)),
]


def good_calls(x, out):
    """The nearest valid neighbours of the bad calls."""
    reduce(x, out), reduce(x, dim=1), reduce(x, dim=(1,)), reduce(x, dim=1, keepdim=True)
    reduce(x, x.new_empty(3), dim=0), reduce(x, out, weights=x.new_ones(1)), norm(x, out, ord=1)
    reduce_all([x, x], out), reduce_all([x, x.new_ones(1)], out), norm([x, x], x.new_empty(2), each=True)
    for place in PLACES.values():
        place(x, out, lambda tensor: tensor)


@pytest.fixture(params=["cold", "warm"])
def assert_refused(request, device):
    def check(error, message, call):
        x, out = torch.ones(2, 3, device=device), torch.full((1,), 9.0, device=device)
        forget()
        if request.param == "warm":
            warm(good_calls, x, out.clone())
        for _ in range(CALLS_TO_WARM):
            with pytest.raises(error, match=message):
                call(x, out)
        assert (out.item(), out._version) == (9, 0)
        assert reduce(x, out).item() == 6

    return check


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("place", PLACES)
def test_bad_tensors(assert_refused, place):
    for error, message, spoil in BAD_TENSORS:
        is_fine = (place, spoil) == ("where", misaligned) or (place == "tensor alone" and "meta" in message)
        if not is_fine:
            assert_refused(error, message, lambda x, out, spoil=spoil: PLACES[place](x, out, spoil))


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[case[1] for case in BAD_CALLS])
def test_bad_calls(assert_refused, error, message, call):
    assert_refused(error, message, call)


def test_deterministic_mode_refuses_only_atomics_whose_order_shows(device):
    x = torch.ones(5, device=device)
    warm(reduce, x, strategy="atomic")
    torch.use_deterministic_algorithms(True)
    try:
        for tensor in (x, x[1:]):
            with pytest.raises(RuntimeError, match="use strategy='auto'"):
                reduce(tensor, strategy="atomic")
        assert reduce(x).item() == reduce(x, strategy="atomic", precision="exact").item() == 5
        assert reduce(x.int(), strategy="atomic").item() == 5
    finally:
        torch.use_deterministic_algorithms(False)


def test_an_exact_state_takes_no_complex_terms(device):
    state, x = torch.zeros(STATE_WORDS, dtype=torch.int64, device=device), torch.ones(3, device=device) * 1j
    with pytest.raises(TypeError, match="imaginary part"):
        torch.ops.cute_vsum.add_to_state(state, [x], None, None, None, False)


def test_a_meta_out_may_not_repeat_its_elements():
    with pytest.raises(ValueError, match="share memory"):
        reduce(torch.ones(2, 3, device="meta"), torch.ones(1, device="meta").expand(2), dim=1)


@pytest.mark.parametrize("count", [LONG_LIST - 1, LONG_LIST])
def test_each_tensor_of_a_known_list_is_checked(device, count):
    pool, out = torch.ones(4 * count, device=device), torch.zeros((), device=device)
    tensors = [*pool[:-8].view(-1, 4), torch.ones(5, device=device)[1:].double(), pool[:0]]
    assert warm(reduce_all, tensors, out).item() == 4 * count - 4
    with pytest.raises(ValueError, match=r"out overlaps tensors\[3\]"):
        reduce_all(tensors, pool[15])
    assert reduce_all(tensors, pool[-8]).item() == 4 * count - 4
    pool.untyped_storage().resize_(4 * (4 * count - 9))
    with pytest.raises(RuntimeError, match=rf"tensors\[{count - 3}\] has no memory"):
        reduce_all(tensors, out)
    pool.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"tensors\[0\] has no memory"):
        reduce_all(tensors, out)
