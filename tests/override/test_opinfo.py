"""PyTorch's own samples and bad inputs for each operator, in every form, against torch's kernels."""

import re
import warnings
from typing import NamedTuple

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cute_vsum.plan.groups import BAD_INDEX
from tests.opinfos import opinfos


class Subject(NamedTuple):
    counted_as: str
    refusals: tuple[str, ...] = ()
    is_rough: bool = False  # torch finds coordinates or adds in the narrow type, so float64 is the judge


OTHER_ORDER = "the order is neither 1 nor 2"
SUBJECTS = {
    "sum": Subject("sum"),
    "mean": Subject("mean"),
    "nansum": Subject("nansum"),
    "dot": Subject("dot"),
    "linalg.vector_norm": Subject("norm", (OTHER_ORDER,)),
    "norm": Subject("norm", (OTHER_ORDER,)),
    "_foreach_norm": Subject("foreach_norm", (OTHER_ORDER,)),
    "index_add": Subject("index_add"),
    "scatter_add": Subject("scatter_add"),
    "scatter_reduce/sum": Subject("scatter_reduce"),
    "scatter_reduce/mean": Subject("scatter_reduce"),
    "index_put": Subject("index_put"),
    "__getitem__": Subject("index_put"),
    "nn.functional.embedding": Subject("embedding_backward"),
    "nn.functional.embedding_bag": Subject("embedding_bag_backward"),
    "nn.functional.interpolate/bilinear": Subject("interpolate_backward", is_rough=True),
    "nn.functional.interpolate/bicubic": Subject("interpolate_backward", is_rough=True),
    "_upsample_bilinear2d_aa": Subject("interpolate_backward", is_rough=True),
    "nn.functional.adaptive_avg_pool2d": Subject("adaptive_avg_pool_backward", is_rough=True),
    "nn.functional.grid_sample": Subject("grid_sample_backward", is_rough=True),
    "grid_sampler_2d": Subject("grid_sample_backward", is_rough=True),
    "nn.functional.nll_loss": Subject("nll_loss2d", is_rough=True),
    "nn.functional.cross_entropy": Subject("nll_loss2d", is_rough=True),
    "bincount": Subject("bincount"),
    "_segment_reduce/lengths": Subject("segment_reduce", ("a mean has an initial value",)),
    "_segment_reduce/offsets": Subject("segment_reduce", ("a mean has an initial value",)),
}
ON_GPU = [torch.float32, torch.bfloat16]  # each type compiles kernels of its own
ON_CPU = [torch.float32, torch.float64, torch.bfloat16, torch.complex64, torch.int32, torch.bool]
TOLERANCES = {torch.bfloat16: 2**-5, torch.float32: 2e-6, torch.float64: 1e-14, torch.complex64: 2e-6}


def opinfo(name):
    wanted = name.partition("/")[::2]
    return next(op for op in opinfos() if (op.name, op.variant_test_name) == wanted)


def cases():
    for device, dtypes, marks in (("cpu", ON_CPU, ()), ("cuda", ON_GPU, pytest.mark.gpu)):
        for name in SUBJECTS:
            for dtype in [torch.int64] if name == "bincount" else dtypes:
                yield pytest.param(
                    torch.device(device), name, dtype, id=f"{device}-{name}-{dtype}", marks=marks
                )


def copied(tree):
    return tree_map_only(torch.Tensor, lambda t: t.detach().clone().requires_grad_(t.requires_grad), tree)


def outcome(run):
    """Return a call's tensors, or its error's type; and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = tree_leaves(run())
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            result = type(error), str(error).partition("\n")[0]
    return result, any("resized" in str(warning.message) for warning in caught)


def forms(op, sample, dtype):
    """Yield functions that each return all that one form of the call gives or writes."""

    def new():
        first, args, kwargs = copied((sample.input, sample.args, sample.kwargs))
        result = op.op(first, *args, **kwargs)
        leaves = [leaf for leaf in tree_leaves((first, args)) if getattr(leaf, "requires_grad", False)]
        if not (isinstance(result, torch.Tensor) and result.requires_grad):
            return result
        upstream = torch.linspace(1, 2, result.numel(), device=result.device).view(result.shape)
        upstream = upstream.to(dtype).to(result.dtype)
        return result, torch.autograd.grad(result, leaves, upstream, allow_unused=True)

    @torch.no_grad()
    def in_place():
        first = sample.input.detach().clone()
        assert op.inplace_variant(first, *sample.args, **sample.kwargs) is first
        return first, torch.tensor(first._version)

    @torch.no_grad()
    def into(make_out):
        out = make_out(op.op(sample.input, *sample.args, **sample.kwargs))
        assert op.op(sample.input, *sample.args, **sample.kwargs, out=out) is out
        return out

    yield new
    if op.inplace_variant is not None:
        yield in_place
    if op.supports_out and isinstance(sample.input, torch.Tensor):
        yield lambda: into(lambda like: like.new_zeros(*like.shape, 2)[..., 0])
        yield lambda: into(lambda like: like.new_empty(0))
        yield lambda: into(lambda like: like.new_empty(like.numel() + 1))


def widened(sample):
    def widen(own):
        is_float = isinstance(own, torch.Tensor) and own.is_floating_point()
        return own.detach().double().requires_grad_(own.requires_grad) if is_float else own

    return sample.transform(widen)


def assert_alike(actual, expected, wide=None):
    if isinstance(expected, tuple) or isinstance(actual, tuple):
        assert actual == expected
        return
    for ours, torchs, truth in zip(actual, expected, wide or expected, strict=True):
        if torchs is None or torchs.is_sparse:
            torch.testing.assert_close(ours, torchs)
            continue
        # Torch's error is relative to the terms, which are up to 9 and may cancel.
        tolerance = TOLERANCES.get(torchs.dtype, 0)
        assert (ours.dtype, strides_of(ours)) == (torchs.dtype, strides_of(torchs))
        if wide and torchs.numel():  # we may be as far from the truth as torch is
            own_error = (torchs - truth).nan_to_num(0).abs().max().item()
            ours, torchs = ours.double(), truth
        slack = 32 * tolerance + (own_error if wide and torchs.numel() else 0)
        torch.testing.assert_close(ours, torchs, rtol=tolerance, atol=slack, equal_nan=True)


def strides_of(tensor):
    return [stride for stride, extent in zip(tensor.stride(), tensor.shape, strict=True) if extent > 1]


@pytest.mark.parametrize(("device", "name", "dtype"), list(cases()))
def test_samples(override, device, name, dtype):
    op, subject, scope = opinfo(name), SUBJECTS[name], override()
    if not op.supports_dtype(dtype, device.type):
        pytest.skip("torch does not have this type")
    requires_grad = op.supports_autograd and dtype in op.supported_backward_dtypes(device.type)
    for sample in op.sample_inputs(device.type, dtype, requires_grad=requires_grad):
        sample.kwargs.pop("disable_fastpath", None)  # a note to torch's own foreach tests
        wide = outcome(next(forms(op, widened(sample), dtype)))[0] if subject.is_rough else None
        for form in forms(op, sample, dtype):
            expected, is_warned = outcome(form)
            with scope:
                actual, warns = outcome(form)
            assert_alike(actual, expected, wide)
            assert warns == is_warned
    assert {reason for reasons in scope.handed_back.values() for reason in reasons} <= set(subject.refusals)
    has_sums = requires_grad if "bag" in name else dtype.is_floating_point or name == "bincount"
    assert scope.taken[subject.counted_as] or not has_sums


@pytest.mark.parametrize("strict", [False, True])
def test_bad_inputs_raise_torchs_errors(override, device, strict):
    ops = [op for op in map(opinfo, SUBJECTS) if op.error_inputs_func is not None]
    assert len(ops) >= 4
    for op in ops:
        for bad in op.error_inputs(device.type):
            sample, error, message = bad.sample_input, bad.error_type, bad.error_regex
            if re.match(r"index \d+ is out of bounds", message):  # where a GPU would assert
                error, message = IndexError, BAD_INDEX
            with override(strict=strict), pytest.raises(error, match=message):
                op.op(sample.input, *sample.args, **sample.kwargs)
