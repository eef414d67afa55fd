"""Bad input gets our own message, and nothing is written."""

import pytest
import torch

from cute_vsum import reduce


def freed(x):
    x = x.clone()
    x.untyped_storage().resize_(0)
    return x


BAD_CALLS = [
    (TypeError, "must be a torch.Tensor, not list", lambda x, out: reduce([1.0], out)),
    (TypeError, "out must be a torch.Tensor", lambda x, out: reduce(x, 0)),
    (TypeError, "only dense", lambda x, out: reduce(x.to_sparse(), out)),
    (
        TypeError,
        "is nested",
        lambda x, out: reduce(torch.nested.as_nested_tensor(list(x), layout=torch.jagged), out),
    ),
    (TypeError, "unsupported dtype torch.uint32", lambda x, out: reduce(x.view(torch.uint32), out)),
    (RuntimeError, "has no memory", lambda x, out: reduce(freed(x), out)),
    (RuntimeError, "has no memory", lambda x, out: reduce(x, freed(out))),
    (ValueError, "out must have one element", lambda x, out: reduce(x, out.expand(2))),
    (ValueError, r"out must have shape \(3,\)", lambda x, out: reduce(x, out, dim=0)),
    (ValueError, "share memory", lambda x, out: reduce(x, out.expand(3), dim=0)),
    (ValueError, "out is on meta", lambda x, out: reduce(x, out.to("meta"))),
    (ValueError, "the input on meta", lambda x, out: reduce(x.to("meta"), out)),
    (ValueError, "overlaps", lambda x, out: reduce(x, x[0, :1])),
    (ValueError, "overlaps", lambda x, out: reduce(x[:, ::2], x[:, 2], dim=1)),
    (TypeError, "would truncate", lambda x, out: reduce(x, out.view(torch.int32))),
    (TypeError, "imaginary part", lambda x, out: reduce(x * 1j, out)),
    (TypeError, "disagrees with out", lambda x, out: reduce(x, out, dtype=torch.float64)),
    (TypeError, "must be a torch.dtype", lambda x, out: reduce(x, dtype="float32")),
    (TypeError, "cannot hold a sum", lambda x, out: reduce(x, dtype=torch.float8_e5m2)),
    (
        ValueError,
        "precision must be one of 'high', 'fast', 'exact'",
        lambda x, out: reduce(x, out, precision="low"),
    ),
    (ValueError, "strategy must be one of", lambda x, out: reduce(x, out, strategy=["auto"])),
    (ValueError, "transform must be one of", lambda x, out: reduce(x, out, transform=abs)),
    (ValueError, "only 'auto' is allowed", lambda x, out: reduce(x, dim=0, strategy="atomic")),
    (ValueError, "real types only", lambda x, out: reduce(x * 1j, transform="abs")),
    (
        ValueError,
        "up to 32 bits",
        lambda x, out: reduce(x.double(), out, precision="exact", transform="square"),
    ),
    (IndexError, r"range of \[-2, 1\], but got 2", lambda x, out: reduce(x, dim=2)),
    (RuntimeError, "appears multiple times", lambda x, out: reduce(x, dim=(1, -1))),
    (TypeError, "dim must be an int", lambda x, out: reduce(x, dim=0.5)),
    (TypeError, "keepdim must be", lambda x, out: reduce(x, dim=0, keepdim="yes")),
    (RuntimeError, "automatic differentiation", lambda x, out: reduce(x.clone().requires_grad_(), out)),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_CALLS, ids=[case[1] for case in BAD_CALLS])
def test_bad_input(device, error, message, call):
    x, out = torch.ones(2, 3, device=device), torch.full((1,), 9.0, device=device)
    with pytest.raises(error, match=message):
        call(x, out)
    assert (out.item(), out._version) == (9, 0)
    assert reduce(x, out).item() == 6


def test_atomics_are_refused_in_deterministic_mode(device):
    x = torch.ones(5, device=device)
    reduce(x, strategy="atomic")
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="use strategy='auto'"):
            reduce(x, strategy="atomic")
        assert reduce(x).item() == 5
    finally:
        torch.use_deterministic_algorithms(False)
