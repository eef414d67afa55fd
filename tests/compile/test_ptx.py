"""Every kernel family compiles for every architecture, with wide loads and no local memory."""

import re
from unittest.mock import Mock

import pytest
import torch

from cute_vsum import Groups, jit, reduce
from cute_vsum.bench import instructions
from cute_vsum.ir import Problem
from cute_vsum.ir.epilogues import MEAN, ROOT, UNROUNDED
from cute_vsum.ir.functions import FUNCTIONS
from cute_vsum.plan.ordered import plan_ordered, vector_items
from cute_vsum.plan.sort import plan_sort
from cute_vsum.plan.spec import KernelSpec
from tests.cards import CARDS
from tests.extensions import LOG, extended
from tests.fake_gpu import fake_gpu
from tests.families import FAMILIES, GROUP_FAMILIES, HEAVY, HEAVY_FAMILIES, LONG
from tests.oracle import DTYPES
from tests.plans import meta, plan_of, planner_for

CASES = list(instructions.cases(torch.float32, torch.device("cpu"), 2**12))


@pytest.fixture
def ptx_of(tmp_path, capfd):
    from cute_vsum.jit.build import compile_spec

    def compile_to_ptx(spec, has_library_calls=False):
        no_spills = "--ptxas-options '--warn-on-spills --warning-as-error'"
        ptx = compile_spec(spec, f"--keep-ptx --dump-dir {tmp_path} {no_spills}").__ptx__
        assert "warning" not in capfd.readouterr().err  # which users would see
        assert f".target sm_{spec.arch}" in ptx
        assert ".local" not in ptx
        assert has_library_calls or ".ftz" not in ptx  # CUDA's own logarithm flushes a normalized value
        names = re.findall(r"\.entry (\w+)", ptx)
        assert all(name.startswith("cute_vsum_") and "cutlass" in name for name in names), names
        assert len({name[:70] for name in names}) == len(names), names
        return ptx

    return compile_to_ptx


def has_wide_loads(ptx):
    return bool(re.search(r"ld\.global(\.cs)?\.v4\.b32", ptx))


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_is_planned_as_it_says(name):
    assert str(FAMILIES[name].plan(CARDS[90])) == FAMILIES[name].planned


def test_kernels_differ_in_the_part_of_their_names_that_a_profiler_shows():
    plans = [family.plan(CARDS[90]).steps for family in FAMILIES.values()]
    plans += [family.plan(CARDS[90]) for family in GROUP_FAMILIES.values()]
    specs = {step.spec for plan in plans for step in plan}
    assert len({spec.kernel_name("final_reduce")[:70] for spec in specs}) == len(specs)


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize("name", FAMILIES)
def test_families(ptx_of, name, arch):
    for spec, _, _ in FAMILIES[name].plan(CARDS[arch]).steps:
        ptx = ptx_of(spec)
        assert has_wide_loads(ptx) == (spec.readers[0] == "vector" and spec.items > 1)
        assert ptx.count(".entry") == (2 if spec.finish == "two_pass" else 1)
        assert ("griddepcontrol" in ptx) == ((spec.has_dependent or spec.program == "repair") and arch >= 90)


@pytest.mark.parametrize("arch", [80, 90, 120])
@pytest.mark.parametrize("name", GROUP_FAMILIES)
def test_group_families(ptx_of, name, arch):
    specs = [step.spec for step in GROUP_FAMILIES[name].plan(CARDS[arch])]
    planned = ", ".join(f"{spec.mapping} {spec.items} {spec.accumulator}" for spec in specs)
    assert planned == GROUP_FAMILIES[name].planned or CARDS[arch].slow_float64
    for spec in specs:
        ptx = ptx_of(spec)
        assert has_wide_loads(ptx) == (spec.items == spec.most_items)
        assert "__assertfail" in ptx


@pytest.mark.parametrize("family", range(len(HEAVY_FAMILIES)))
@pytest.mark.parametrize("name", HEAVY)
def test_formulas_and_statistics(ptx_of, name, family):
    card, family = CARDS[[80, 90, 120][family % 3]], HEAVY_FAMILIES[family]
    plan = family._replace(options=family.options | HEAVY[name]).plan(card)
    for step in getattr(plan, "steps", plan):
        ptx_of(step.spec, has_library_calls=name == "logsumexp")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_function_compiles(dtype):
    from cute_vsum.jit.build import compile_spec

    def everything(a, b):
        return sum(a.tape.apply(name, *(a, b, a)[: own.arguments]) for name, own in FUNCTIONS.items())

    x = meta((1, 99), dtype)
    compile_spec(plan_of(x, dim=0, others=[x], transform=everything).steps[0].spec)


@pytest.mark.parametrize("precision", ["fast", "exact"])
def test_no_step_of_a_formula_can_be_fused(ptx_of, precision):
    x = meta(2**20)
    options = {"transform": lambda a, b, c: (a * b - c).sqrt() / a + b, "precision": precision}
    ptx = ptx_of(plan_of(x, others=[x, x], **options).steps[0].spec)
    found = set(re.findall(r"(?:mul|sub|div|sqrt|fma)[.\w]*\.f32", ptx))
    assert found - {"sub.rn.f32"} == {"mul.rn.f32", "div.rn.f32", "sqrt.rn.f32"}


@pytest.mark.parametrize("width", [3, 64, 128])
def test_gathers_and_their_gradients(ptx_of, width):
    specs, index = set(), torch.zeros(2**14, dtype=torch.int64)
    leaves = [torch.empty(shape, requires_grad=True) for shape in ((2**10, width), (2**14, 1))]
    with fake_gpu(lambda spec: specs.add(spec) or Mock()):
        found = reduce(leaves[0], weights=leaves[1], by=Groups.from_index(index, 2**10, rows=index.int()))
        torch.autograd.grad(found, leaves, torch.empty_like(found))
    gathered = [spec for spec in specs if spec.problem.term.gathers]
    assert len(gathered) == 3
    assert all(has_wide_loads(ptx_of(spec)) == (width > 3) for spec in gathered)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_on_the_oldest_architecture(ptx_of, dtype):
    assert has_wide_loads(ptx_of(plan_of(meta(LONG, dtype), CARDS[80]).steps[0].spec))


def test_bytes_are_added_four_at_a_time_unless_they_are_counted_too(ptx_of):
    x, counted = meta(LONG, torch.int8), {"epilogue": MEAN, "ignore_nan": True, "dtype": torch.float32}
    assert "dp4a" in ptx_of(plan_of(x).steps[0].spec)
    assert "dp4a" not in ptx_of(plan_of(x, **counted).steps[0].spec)


@pytest.mark.parametrize("arch", CARDS)
def test_lists_and_states(ptx_of, arch):
    for each, dtype, options in (
        (True, torch.float32, {"transform": "square", "epilogue": ROOT}),
        (False, torch.float64, {"precision": "exact", "epilogue": UNROUNDED, "dtype": torch.int64}),
    ):
        planner = planner_for([meta(1, dtype)], 4096, CARDS[arch], **options)
        (step,) = planner.plan(planner.classify_list(each, 2, 4096)[0])
        assert has_wide_loads(ptx_of(step.spec))
    assert "st.global" in ptx_of(KernelSpec("upload", arch, mapping="none"))
    for problem in (
        Problem(),
        Problem(("complex128",), epilogue=MEAN, result="complex128", lengths="counted"),
    ):
        assert "st.global" in ptx_of(KernelSpec("round_state", arch, problem, mapping="states"))


@pytest.mark.parametrize("arch", CARDS)
def test_states_along_a_dimension(ptx_of, arch):
    for dim in (0, 1):
        options = {"precision": "exact", "epilogue": UNROUNDED, "dtype": torch.int64}
        (step,) = plan_of(meta((300, 70)), CARDS[arch], dim=dim, **options).steps
        assert "vote.sync.ballot" in ptx_of(step.spec)


@pytest.mark.parametrize("arch", CARDS)
@pytest.mark.parametrize(
    "types", [("float64",) * 2, ("bfloat16", "float32"), ("bfloat16",) * 2, ("float16",) * 2]
)
def test_ordered_sums_round_every_step(ptx_of, arch, types):
    problem = Problem(types[:1], result=types[1])
    for loads, is_aligned in ((1, True), (4, False), (32, True)):
        items = vector_items(problem, loads) if is_aligned else 1
        ptx = ptx_of(plan_ordered(problem, items, loads, CARDS[arch])[0].spec)
        assert has_wide_loads(ptx) == (loads == 1)
        assert "fma" not in ptx


@pytest.mark.parametrize("arch", CARDS)
def test_the_sort(ptx_of, arch):
    for carried in (None, "int64"):
        assert ptx_of(plan_sort("int32", "wrapped", carried, CARDS[arch])[0].spec).count(".entry") == 2


@pytest.mark.parametrize("precision", ["high", "exact"])
def test_a_new_term_and_a_new_epilogue_need_no_kernel_code(ptx_of, precision):
    with extended():
        plan = plan_of(
            meta(LONG), CARDS[90], transform=lambda a: 1 / a.successor(), epilogue=LOG, precision=precision
        )
        assert re.search(r"(rcp|div)\.rn\.f32", ptx_of(plan.steps[0].spec, has_library_calls=True))


@pytest.mark.parametrize(("precision", "addition"), [("high", "add.f64"), ("fast", "add.f32")])
def test_precision_picks_the_accumulator(ptx_of, precision, addition):
    ptx = ptx_of(plan_of(meta(LONG), CARDS[80], precision=precision).steps[0].spec)
    assert set(re.findall(r"add\.f\d\d", ptx)) == {addition}


def main_loops(ptx):
    """Return the text of each innermost loop that loads operands."""
    labels = {label[1]: label.start() for label in re.finditer(r"^(\$\w+):", ptx, re.MULTILINE)}
    loops = [(labels[jump[1]], jump.end()) for jump in re.finditer(r"bra(?:\.uni)?\s+(\$\w+);", ptx)]
    loops = {(start, end) for start, end in loops if "@present ld.global" in ptx[start:end]}
    outer = {own for own in loops for other in loops - {own} if own[0] <= other[0] and other[1] <= own[1]}
    return [ptx[start:end] for start, end in loops - outer]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("case", range(len(CASES)), ids=[case.name for case in CASES])
def test_no_main_loop_has_float64_where_that_is_slow(ptx_of, case, dtype):
    def specs_of(precision):
        specs, call = set(), [*instructions.cases(dtype, torch.device("cpu"), 2**22)][case].call
        with fake_gpu(lambda spec: specs.add(spec) or Mock(), card=CARDS[89]):
            call(precision=precision)
        return {spec for spec in specs if spec.program not in ("sort", "upload")}

    specs = specs_of("high")
    assert specs == specs_of("exact")
    for spec in specs:
        loops = main_loops(ptx := ptx_of(spec))
        assert loops
        assert not any("f64" in loop for loop in loops)
        if spec.is_bounds and not (spec.fallback or "float64" in spec.problem.auxiliaries):
            assert not re.search(r"(?<!param)(?<!param )\.f64", ptx)  # nor has its finish


def test_that_check_finds_float64_where_it_is_fast(ptx_of):
    assert any("f64" in loop for loop in main_loops(ptx_of(plan_of(meta(LONG)).steps[0].spec)))


def test_an_unknown_architecture_is_reported_in_our_words_and_tried_once(monkeypatch):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"could not build its kernel for sm_999: (?!again)"):
            jit.function_for(KernelSpec("sum", 999))
        monkeypatch.setattr("cute_vsum.jit.build.build", Mock(side_effect=ValueError("again")))
