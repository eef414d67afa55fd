"""The launcher and every kernel family agree with `plan.arguments`. Only the compiled code is a stand-in."""

from math import prod

import pytest
import torch

from cute_vsum import ExactSum, Groups, mean, norm, reduce, reduce_all
from cute_vsum.ir import MEAN, ROOT, ROUND
from cute_vsum.plan.arguments import bind, flattened
from tests.caches import warm
from tests.fake_gpu import STREAM, fake_gpu
from tests.families import FAMILIES, GROUP_FAMILIES

EMPTY = -7.5


@pytest.fixture
def launches():
    """Give each launch's spec and arguments, once they prove to be what its function is compiled for."""
    from cute_vsum.kernels import programs

    found = []

    def function_for(spec):
        def launch(*values):
            compiled = [type(value).__name__ for value in programs.signature(spec)[2:]]
            given = bind(spec, values)
            assert flattened(given) == list(values)
            assert compiled.pop(len(given.tile)).endswith("Stream")
            others = values[: len(given.tile)] + values[len(given.tile) + 1 :]
            assert ["Float64" if isinstance(value, float) else "Int64" for value in others] == compiled
            assert all(isinstance(value, (int, float)) for value in values)
            assert given.stream == STREAM
            assert given.workspace in (0, workspace.address)
            found.append((spec, given))

        return launch

    with fake_gpu(function_for) as workspace:
        yield found


def call(family, x, **others):
    options = family.options | others
    epilogue = options.pop("epilogue", ROUND)
    if epilogue is ROOT:
        del options["transform"]
    options |= {"empty": EMPTY} if epilogue is MEAN else {}
    return warm({ROUND: reduce, MEAN: mean, ROOT: norm}[epilogue], x, **options)


def assert_data(spec, given, operands, result):
    assert given.data.operands == tuple(operand.data_ptr() for operand in operands)
    assert given.data.out == result.data_ptr()
    assert given.data.numbers == (EMPTY,) * spec.problem.epilogue.divides
    assert all(given.data.auxiliaries) if result.requires_grad else not any(given.data.auxiliaries)


@pytest.mark.parametrize("needs_gradient", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_families(launches, name, needs_gradient):
    family = FAMILIES[name]
    x = torch.empty(family.shape, dtype=family.dtype)[family.view]
    x.requires_grad_(needs_gradient and x.is_floating_point())
    others = {"weights": torch.empty(family.weights)} if family.weights else {}
    others |= {"where": torch.empty(family.where, dtype=torch.bool)} if family.where else {}
    result = call(family, x, **others)
    spec, given = launches[-1]
    assert_data(spec, given, [x, *others.values()], result)
    assert prod([*given.sizes, *(axis[0] for axis in given.axes)]) == x.numel()


@pytest.mark.parametrize("name", GROUP_FAMILIES)
def test_group_families(launches, name):
    family = GROUP_FAMILIES[name]
    x = torch.empty(family.shape, dtype=family.dtype)
    labels = torch.zeros(len(x) if family.by == "index" else family.size + 1, 2, dtype=torch.int64)[:, 0]
    by = Groups.from_index(labels, family.size) if family.by == "index" else Groups.from_offsets(labels)
    result = call(family, x, by=by)
    spec, given = launches[-1]
    assert_data(spec, given, [x], result)
    entries = len(x) if spec.is_sparse else family.size
    assert (given.sizes.groups, prod(axis[0] for axis in given.axes)) == (entries, x.numel())
    if spec.mapping == "scatter":
        assert (given.buffers.labels, given.sizes.label_stride) == (labels.data_ptr(), 2)
    elif spec.mapping == "segments":
        assert (given.buffers.offsets, given.sizes.offset_stride) == (labels.data_ptr(), 2)
        assert given.buffers.order == 0
    else:
        sorts = [own for spec, own in launches if spec.mapping == "sort"]
        assert {(own.data.operands, own.data.out, own.buffers.offsets) for own in sorts} == {
            ((labels.data_ptr(),), given.buffers.order, given.buffers.offsets)
        }
        assert {(own.sizes.label_stride, own.sizes.rows, own.sizes.groups) for own in sorts} == {
            (2, len(x), family.size)
        }


@pytest.mark.parametrize("kind", ["total", "rows", "offsets", "scattered", "sorted"])
def test_a_terms_numbers_come_before_the_epilogues(launches, kind):
    x, labels = torch.empty(90, 40 if kind == "sorted" else 2), torch.zeros(90, dtype=torch.int64)
    by = Groups.from_offsets(labels) if kind == "offsets" else Groups.from_index(labels, 3)
    options = {"total": {}, "rows": {"dim": 1}}.get(kind, {"by": by})
    warm(mean, (x, x), transform=lambda a, b: a * 2 + b * 3, empty=EMPTY, **options)
    assert launches[-1][1].data[3:5] == ((2, 3), (EMPTY,))
    warm(reduce_all, [x, x[1:]], transform=lambda a: a * 5)
    assert launches[-1][1].data[3:5] == ((5,), ())


@pytest.mark.parametrize("each", [False, True])
def test_lists(launches, each):
    result = reduce_all([torch.empty(5), torch.empty(70)], each=each)
    (_, upload), (spec, given) = launches
    assert (given.data.operands, given.data.out) == ((upload.data.out,), result.data_ptr())
    assert (spec.mapping, given.sizes.entries, given.sizes.elements) == ("each" if each else "list", 2, 75)


def test_states(launches):
    total = ExactSum("cpu").add(x := torch.empty(5))
    result = total.result()
    (_, adding), (_, rounding) = launches
    assert adding.data.operands == (x.data_ptr(),)
    assert (rounding.data.operands, rounding.data.out) == ((adding.data.out,), result.data_ptr())
