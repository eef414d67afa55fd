"""`python -m cute_vsum` and the benchmark, on whichever device there is."""

import json

import pytest
import torch

from cute_vsum.bench import report, tune
from cute_vsum.bench.race import Race, expect
from tests.processes import run_python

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


@pytest.mark.gpu
def test_a_filled_cache_spares_the_compiler():
    run_python("-m", "cute_vsum", "--fill-cache")
    script = """
import sys, torch, cute_vsum
assert cute_vsum.reduce(torch.ones(9, dtype=torch.int16, device="cuda")).item() == 9
assert "cutlass" not in sys.modules
"""
    run_python("-c", script)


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
        assert "nothing is timed" in output


def test_a_wrong_contender_is_not_raced():
    x = torch.ones(1000)
    with pytest.raises(SystemExit, match="sloppy is wrong"):
        Race("ones", x, x.nbytes, ()).enter("sloppy", x[1:].sum, expect(x))


def test_report():
    row = {"case": "a", "bytes": 4e6, "protocol": "dirty", "microseconds": {"cute_vsum": 2.0, "peer": 3.0}}
    cells = report.format_suite("main", [row]).splitlines()[-2].strip("| ").split("|")
    assert [cell.strip() for cell in cells] == ["a", "2.0", "2.00", "3.0 (1.500)"]


def test_tuning_merges_sizes_that_one_shape_serves():
    small, large = "(256, 0, True)", "(512, 8, True)"
    times = {100: (1, 2), 200: (5, 4), 400: (7, 7.01)}
    results = [{"bytes": size, "times": {small: [a] * 3, large: [b] * 3}} for size, (a, b) in times.items()]
    assert tune.table_rows(results) == ["DenseRow(150, 256, 0, True)", "DenseRow(ANY_SIZE, 512, 8, True)"]
