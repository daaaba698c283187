"""The cache of kernels, across an upgrade of a small package."""

import os
import subprocess
import sys

import numba
import numpy as np
import pytest

from router.flow.jit import kernel

CALLER = """
from pkg import callee
from pkg.callee import OFFSETS, Pair
from router.flow.jit import lean_kernel

@lean_kernel
def total(pair):
    return callee.scaled(pair.first) + OFFSETS[0]

print(total(Pair(1, 2)), sum(total.compiled.stats.cache_hits.values()))
"""
CALLEE = """
from collections import namedtuple
import numpy as np
from router.flow.jit import lean_kernel

Pair, OFFSETS = namedtuple("Pair", "first second"), np.array([100])

@lean_kernel
def scaled(number):
    return 10 * number
"""


@pytest.mark.parametrize("is_writable", [True, False])
@pytest.mark.slow
def test_a_change_in_another_file_is_compiled_in(tmp_path, is_writable):
    (package := tmp_path / "pkg").mkdir()
    (package / "caller.py").write_text(CALLER)
    if not is_writable:  # A file in its place stops root too.
        (package / "__pycache__").touch()
    environment = {k: v for k, v in os.environ.items() if k != "NUMBA_CACHE_DIR"}
    environment |= {
        "XDG_CACHE_HOME": str(tmp_path / "home"),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }

    def run(source):
        (package / "callee.py").write_text(source)
        line = [sys.executable, "-B", "-m", "pkg.caller"]
        return subprocess.check_output(line, cwd=tmp_path, env=environment, text=True).split()

    assert run(source := CALLEE) == ["110", "0"]
    assert run(source + "# No kernel has changed.") == ["110", "1"]
    assert run(source := source.replace("10 *", "20 *")) == ["120", "0"]
    assert len(list(tmp_path.rglob("*.nbc"))) == 2
    if is_writable:
        assert run(source := source.replace("100", "300")) == ["320", "0"]
        assert run(source := source.replace("first second", "second first")) == ["340", "0"]
        for file in tmp_path.rglob("*.nbc"):
            file.write_bytes(file.read_bytes()[:99])
        assert run(source) == ["340", "0"]


def test_with_numba_switched_off_a_kernel_still_returns_pythons_numbers(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", True)

    @kernel
    def summary(numbers):
        return numbers.sum(), numbers.any()

    assert [type(each) for each in summary(np.ones(2))] == [float, bool]
