"""`python -m cute_vsum` and the benchmark, on whichever device there is."""

import json
from importlib.util import find_spec

import pytest
import torch

from cute_vsum.__main__ import card_advice
from cute_vsum.bench import plots, report, tune
from cute_vsum.bench.race import Race, expect
from cute_vsum.bench.suites import SUITES
from cute_vsum.device import card
from cute_vsum.device.report import describe
from cute_vsum.jit import toolchain
from tests.processes import run_python, torchrun

ENTRY = """
from task import input_t, output_t
def custom_kernel(data: input_t) -> output_t:
    return data[0].sum()
"""


def test_self_check_says_what_is_missing(tmp_path):
    output = run_python("-m", "cute_vsum", CUTE_VSUM_CACHE_DIR=tmp_path, PATH=tmp_path)
    assert f"cache: {tmp_path}" in output
    assert "Install gcc or binutils" in output
    assert f"self-check on the {'GPU' if torch.cuda.is_available() else 'CPU'}: passed" in output


@pytest.mark.parametrize(
    ("capability", "driver", "words"),
    [
        ((9, 0), 13000, []),
        ((8, 0), 12040, ["575.51.03"]),
        ((8, 9), 12090, []),
        ((11, 0), 13000, ["cu13 extra"]),
    ],
)
def test_advice_on_drivers_and_cards(monkeypatch, capability, driver, words):
    monkeypatch.setattr(toolchain, "version_of", lambda name: None)
    assert all(word in line for word, line in zip(words, card_advice(capability, driver), strict=True))


def test_which_cards_are_slow_at_float64(monkeypatch):
    monkeypatch.delenv(card.SLOW_FLOAT64, raising=False)
    fast = ["NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA GH200 480GB", "NVIDIA B200"]
    slow = ["NVIDIA H20", "NVIDIA H800", "NVIDIA RTX A1000", "NVIDIA RTX A3000", "NVIDIA B300 SXM6", "new"]
    assert list(filter(card.is_slow_at_float64, fast + slow)) == slow
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "NVIDIA H100")
    for forced, words in (("1", "slow and avoided"), ("0", "fast and used")):
        monkeypatch.setenv(card.SLOW_FLOAT64, forced)
        assert {card.is_slow_at_float64(name) for name in fast + slow} == {forced == "1"}
        assert words in describe()["float64"]
    monkeypatch.setenv(card.SLOW_FLOAT64, "yes")
    with pytest.raises(ValueError, match="must be 0 or 1"):
        card.is_slow_at_float64("new")


@pytest.mark.gpu
def test_a_filled_cache_spares_the_compiler(tmp_path):
    script = """
import sys, torch, cute_vsum
assert cute_vsum.reduce(torch.ones(9, dtype=torch.int16, device="cuda")).item() == 9
x, index = torch.ones(50_000, 64, device="cuda"), torch.randint(5000, (50_000,), device="cuda")
with cute_vsum.override(strict=True):
    assert x.new_zeros(5000, 64).index_add_(0, index, x).sum().item() == x.numel()
assert "cutlass" not in sys.modules
"""
    assert "AssertionError" in run_python("-c", script, status=1, CUTE_VSUM_CACHE_DIR=tmp_path / "empty")
    run_python("-m", "cute_vsum", "--fill-cache", CUTE_VSUM_CACHE_DIR=tmp_path)
    run_python("-c", script, CUTE_VSUM_CACHE_DIR=tmp_path)


def test_benchmark(tmp_path):
    (tmp_path / "entry.py").write_text(ENTRY)
    (tmp_path / "broken.py").write_text("raise OSError('no such library')")
    arguments = "--suite main accuracy --sizes 5000 --repeats 3 --json r.json --plot r.png"
    arguments += " --peer entry.py --peer broken.py"
    output = run_python("-m", "cute_vsum.bench", *arguments.split(), cwd=tmp_path)
    results = json.loads((tmp_path / "r.json").read_text())
    assert "skipped broken" in output
    assert {row["ulps"]["exact"] for row in results["suites"]["accuracy"]} == {0}
    assert (tmp_path / "r.png").read_bytes().startswith(b"\x89PNG")
    if torch.cuda.is_available():
        assert {"cute_vsum", "torch.sum", "entry", "floor"} <= set(
            results["suites"]["main"][0]["microseconds"]
        )
    else:
        assert "No CUDA device" in output


def test_the_benchmark_for_several_cards():
    output = torchrun(2, "-m", "cute_vsum.bench.cards", CUDA_VISIBLE_DEVICES="")
    assert output.count("on 2 ranks, wall") == 2
    assert "fully_shard, 4 microbatches" in output
    assert "torchrun" in run_python("-m", "cute_vsum.bench.cards", status=1)


def test_the_other_suites_check_their_results_without_a_gpu():
    left_out = {"main", "sweep", "cpu"} | (set() if find_spec("torch_geometric") else {"small", "backend"})
    suites = sorted(set(SUITES) - left_out)
    output = run_python("-m", "cute_vsum.bench", "--suite", *suites, CUDA_VISIBLE_DEVICES="")
    assert {line.split(",")[0] for line in output.splitlines() if "right on the CPU" in line} == set(suites)


def test_the_shapes_report_and_plot(tmp_path):
    times = [{"cute_vsum": 2.0, "torch.sum": peer, "exact": 3.0} for peer in (1.0, 16.0, 2.0)]
    cases = zip(["float32 slow", "bfloat16 quick", "float64 even"], times, strict=True)
    rows = [{"case": case, "bytes": 100, "protocol": "clean", "microseconds": own} for case, own in cases]
    lines = [line.replace(" ", "") for line in report.format_suite("shapes", rows).splitlines()[4:7]]
    assert lines == [
        "|float32slow|2.0|1.0|2.000|",
        "|bfloat16quick|2.0|16.0|0.125|",
        "|geometricmeanof2|||0.500|",
    ]
    plots.draw({"environment": {"device": "GPU"}, "suites": {"shapes": rows}}, tmp_path / "shapes.png")
    assert (tmp_path / "shapes.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_contender_is_not_raced():
    x = torch.ones(1000)
    with pytest.raises(SystemExit, match="sloppy is wrong"):
        Race("ones", [x], ()).enter({"sloppy": x[1:].sum}, expect(x))


def test_report():
    row = {"case": "a", "bytes": 4e6, "protocol": "dirty", "microseconds": {"cute_vsum": 2.0, "peer": 3.0}}
    cells = report.format_suite("main", [row]).splitlines()[-2].strip("| ").split("|")
    assert [cell.strip() for cell in cells] == ["a", "2.0", "2.00", "3.0 (1.500)"]


def test_tuning_merges_sizes_that_one_shape_serves():
    small, large = "(256, 0, True)", "(512, 8, True)"
    times = {100: (1, 2), 200: (5, 4), 400: (7, 7.01)}
    results = [{"bytes": size, "times": {small: [a] * 3, large: [b] * 3}} for size, (a, b) in times.items()]
    assert tune.table_rows(results) == ["DenseRow(150, 256, 0, True)", "DenseRow(ANY_SIZE, 512, 8, True)"]
