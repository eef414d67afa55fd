"""The examples and the manual's snippets run, on the GPU if there is one."""

import re

import pytest

from tests.processes import LOOPBACK, ROOT, run_python, torchrun

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))
# Without a GPU the override does nothing, and then the pages' assertions about it would show nothing.
OVERRIDE_ON_THE_CPU = """
import torch
from cute_vsum.overriding import operators, registration, switch
if not torch.cuda.is_available():
    on_cpu = {name: own for name, own in operators.OPERATORS.items() if "cudnn" not in name}
    switch._registration_for_gpus = lambda own=registration.Registration("CPU", on_cpu): own
"""


def snippets(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    """Return the names that GitHub gives a page's headings."""
    prose = re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [page for page in PAGES if snippets(page)], ids=lambda page: page.name)
def test_snippets(page, tmp_path):
    run_python("-c", "\n".join([OVERRIDE_ON_THE_CPU, *snippets(page)]), cwd=tmp_path, **LOOPBACK)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_anchors(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#([^)]*)\)", page.read_text())
    assert [link for link in links if link[1] not in anchors(page.parent / (link[0] or page.name))] == []


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_examples(example, tmp_path):
    assert run_python(example, cwd=tmp_path, MPLBACKEND="agg")


def test_the_ranks_example_under_torchrun(tmp_path):
    (example,) = ROOT.glob("examples/*_ranks.py")
    assert "2 ranks agree with math.fsum" in torchrun(2, example, cwd=tmp_path)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_weights_example_under_torchrun(tmp_path, device):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = torchrun(4, ROOT / "examples/8_the_same_weights.py", cwd=tmp_path, **hidden)
    ours, plain = (re.findall(rf"(?:{words}) (\w{{12}})", output) for words in (":|ordered", "plain torch"))
    assert (len(ours), len(set(ours))) == (10, 1)
    assert len(set(plain)) >= 4
