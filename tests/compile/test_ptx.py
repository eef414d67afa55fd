"""Every kernel family compiles for every architecture, with wide loads and no local memory."""

import re

import pytest
import torch

from cute_vsum import checks, jit
from cute_vsum.plan import planner
from cute_vsum.plan.dtypes import STATE
from cute_vsum.plan.planner import Request, View
from cute_vsum.plan.spec import KernelSpec
from tests.cards import CARDS
from tests.families import FAMILIES, LONG, Family
from tests.oracle import DTYPES

SCALAR = View((), ())


def spec_of(family, arch):
    x = torch.empty(family.shape, dtype=family.dtype, device="meta")[family.view]
    request, shape = checks.check_reduce(x, None, checks.Options(**family.options))
    views = [View(tuple(tensor.shape), tensor.stride()) for tensor in (x, torch.empty(shape, device="meta"))]
    return planner.plan_sum(request, *views, x.storage_offset() == 0, CARDS[arch]).spec


@pytest.fixture
def ptx_of(tmp_path):
    from cute_vsum.jit.build import compile_spec

    def compile_to_ptx(spec):
        no_spills = "--ptxas-options '--warn-on-spills --warning-as-error'"
        ptx = compile_spec(spec, f"--keep-ptx --dump-dir {tmp_path} {no_spills}").__ptx__
        assert f".target sm_{spec.arch}" in ptx
        assert ".local" not in ptx
        assert ".ftz" not in ptx
        return ptx

    return compile_to_ptx


def has_wide_loads(ptx):
    return bool(re.search(r"ld\.global(\.cs)?\.v4\.b32", ptx))


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_families(ptx_of, name, arch):
    spec = spec_of(FAMILIES[name], arch)
    ptx = ptx_of(spec)
    assert has_wide_loads(ptx) == (spec.source != "gather")
    assert ptx.count(".entry") == (2 if spec.finish == "two_pass" else 1)
    assert ("griddepcontrol" in ptx) == (spec.finish == "two_pass" and arch >= 90)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_on_the_oldest_architecture(ptx_of, dtype):
    assert has_wide_loads(ptx_of(spec_of(Family(LONG, dtype), 80)))


@pytest.mark.parametrize("arch", CARDS)
def test_tables_and_states(ptx_of, arch):
    for request in (
        Request("float32", "float64", transform="square"),
        Request("float64", STATE, precision="exact"),
    ):
        assert has_wide_loads(ptx_of(planner.plan_many(request, 2, 4096, SCALAR, CARDS[arch]).spec))
    for program in ("upload", "round_state"):
        assert "st.global" in ptx_of(KernelSpec(program, arch))


@pytest.mark.parametrize(("precision", "addition"), [("high", "add.f64"), ("fast", "add.f32")])
def test_precision_picks_the_accumulator(ptx_of, precision, addition):
    ptx = ptx_of(spec_of(Family(LONG, options={"precision": precision}), 89))
    assert set(re.findall(r"add\.f\d\d", ptx)) == {addition}


def test_an_unknown_architecture_is_reported_in_our_words():
    with pytest.raises(RuntimeError, match="could not build its kernel for sm_999"):
        jit.function_for(KernelSpec("sum", 999))
