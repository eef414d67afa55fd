"""The disk cache, from new processes. Without a GPU they load the kernel; with one they also sum."""

import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest

from cute_vsum import jit
from cute_vsum.plan.spec import KernelSpec
from tests.processes import ROOT, finish, run_python, start_python

FIRST_CALL = """
import sys, torch, cute_vsum
from cute_vsum import jit
from cute_vsum.plan.spec import KernelSpec
if torch.cuda.is_available():
    assert cute_vsum.reduce(torch.ones(2**20, device="cuda")).item() == 2**20
else:
    assert callable(jit.function_for(KernelSpec("sum", 90)))
print("compiled" if "cutlass" in sys.modules else "cached")
"""


def first_call(folder, **variables):
    return run_python("-c", FIRST_CALL, CUTE_VSUM_CACHE_DIR=folder, **variables).split()[-1]


def test_eight_processes_at_once_then_a_warm_one(tmp_path):
    folder = tmp_path / "new" / "cache"
    processes = [start_python("-c", FIRST_CALL, CUTE_VSUM_CACHE_DIR=folder) for _ in range(8)]
    assert "compiled" in [finish(process).split()[-1] for process in processes]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]
    assert first_call(folder) == "cached"


def test_each_compile_is_logged(tmp_path):
    script = "import logging, sys; logging.basicConfig(level='INFO', stream=sys.stdout)" + FIRST_CALL
    outputs = [run_python("-c", script, CUTE_VSUM_CACHE_DIR=tmp_path) for _ in range(2)]
    assert [output.count("INFO:cute_vsum.jit:compiling cute_vsum_") for output in outputs] == [1, 0]


def test_a_truncated_entry_is_replaced(tmp_path):
    first_call(tmp_path)
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:5000])
    assert [first_call(tmp_path), first_call(tmp_path)] == ["compiled", "cached"]


def test_a_killed_writer_leaves_no_entry(tmp_path):
    die = """
import os, sys
def die_before_publishing(event, arguments):
    if event == "os.rename" and str(arguments[0]).endswith(".part"):
        os.kill(os.getpid(), 9)
sys.addaudithook(die_before_publishing)
"""
    run_python("-c", die + FIRST_CALL, status=-9, CUTE_VSUM_CACHE_DIR=tmp_path)
    assert [path.suffix for path in tmp_path.iterdir()] == [".part"]
    assert first_call(tmp_path) == "compiled"
    (tmp_path / "notes.txt").touch()
    assert "deleted 2 files" in run_python("-m", "cute_vsum", "--clear-cache", CUTE_VSUM_CACHE_DIR=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert first_call(tmp_path / "file" / "cache") == "compiled"


def test_a_folder_open_to_others_is_not_trusted(tmp_path):
    first_call(tmp_path)
    tmp_path.chmod(0o777)
    assert first_call(tmp_path) == "compiled"


def test_a_host_without_a_linker(tmp_path):
    assert first_call(tmp_path, PATH=tmp_path) == "compiled"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("module", ["cutlass", "cutlass.cute", "cute_vsum.kernels.tile"])
def test_an_interrupt_while_the_compiler_is_imported(tmp_path, module):
    interrupt = f"""
import os, signal, sys, time, torch, cute_vsum
from cute_vsum.plan.spec import KernelSpec
class Interrupter:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)
sys.meta_path.insert(0, Interrupter())
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts out ignoring it
try:
    cute_vsum.jit.function_for(KernelSpec("upload", 90))
except KeyboardInterrupt:
    print("interrupted")
"""
    output = run_python("-c", interrupt + FIRST_CALL, CUTE_VSUM_CACHE_DIR=tmp_path)
    assert output.split()[-2:] == ["interrupted", "compiled"]


def test_a_temporary_folder_that_cannot_be_written(tmp_path):
    script = "import os, tempfile, torch; tempfile.tempdir = os.devnull" + FIRST_CALL
    errors = run_python("-c", script, status=1, CUTE_VSUM_CACHE_DIR=tmp_path)
    assert "BuildError: cute_vsum could not build its kernel, because" in errors.splitlines()[-1]
    assert "set TMPDIR" in errors


def test_a_failed_build_is_tried_again_only_after_a_while(monkeypatch):
    now, built = 0, Mock()

    def fail_slowly(spec):
        nonlocal now
        time.sleep(0.1)  # so that the other threads queue
        now += 1
        raise OSError("the disk is full")

    monkeypatch.setattr(jit, "monotonic", lambda: now)
    monkeypatch.setattr(jit, "_functions", {})
    monkeypatch.setattr(jit, "_failures", {})
    monkeypatch.setattr("cute_vsum.jit.disk.load", lambda spec: None)
    monkeypatch.setattr("cute_vsum.jit.build.build", fail_slowly)
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(jit.function_for, KernelSpec("sum", 90)) for _ in range(8)]
    assert all("the disk is full" in str(each.exception()) for each in tries)
    assert now == 1
    now = jit.RETRY_DELAY
    monkeypatch.setattr("cute_vsum.jit.build.build", lambda spec: built)
    assert jit.function_for(KernelSpec("sum", 90)) is built


@pytest.mark.parametrize("change", ["spec", "arch", "source", "version"])
def test_the_key_covers(change, tmp_path, monkeypatch):
    from cute_vsum.jit import disk, toolchain
    from cute_vsum.plan.spec import KernelSpec

    package = shutil.copytree(ROOT / "cute_vsum", tmp_path / "cute_vsum")
    monkeypatch.setattr(toolchain, "__file__", str(package / "jit" / "toolchain.py"))
    monkeypatch.setattr(toolchain, "fingerprint", toolchain.fingerprint.__wrapped__)
    spec = KernelSpec("sum", 90)
    before = disk.symbol(spec)
    assert disk.symbol(spec) == before
    if change == "source":
        (package / "kernels" / "load" / "dense.py").write_text("")
    elif change == "version":
        monkeypatch.setattr(toolchain, "version_of", lambda name: "0")
    else:
        spec = spec._replace(**({"arch": 80} if change == "arch" else {"loads": 3}))
    assert disk.symbol(spec) != before


def test_the_folder_follows_xdg(monkeypatch, tmp_path):
    from cute_vsum.jit import disk

    monkeypatch.delenv("CUTE_VSUM_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert disk.folder() == tmp_path / "cute_vsum"
