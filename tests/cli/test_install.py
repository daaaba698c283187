import os
import shutil
import subprocess
import sys
import zipfile

from tests.rig import ROOT


def test_the_demo_runs_from_a_built_wheel_outside_the_checkout(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    line = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "-q", source]
    subprocess.run(line, cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        packed = set(wheel.namelist())
    files = [*(ROOT / "router").rglob("*.py"), *(ROOT / "router/service/http/page").glob("*.*")]
    assert {str(file.relative_to(ROOT)) for file in files} <= packed
    assert "router/topologies/backbone.yaml" in packed

    # A file where each cache folder would go leaves numba nowhere to write, even for root.
    for package in list((tmp_path / "site/router").rglob("__init__.py")):
        (package.parent / "__pycache__").touch()
    nowhere = {
        "HOME": os.devnull,
        "XDG_CACHE_HOME": os.devnull,
        "PYTHONPATH": str(tmp_path / "site"),
    }
    line = [sys.executable, "-m", "router", "demo", "--duration", "3", "--listen", "127.0.0.1:0"]
    demo = subprocess.run(
        line, cwd=tmp_path, env=nowhere, capture_output=True, text=True, check=True
    )
    assert "mosquitto_sub" in demo.stdout
    assert demo.stdout.count(" first  ") == 5
    assert "Traceback" not in demo.stderr
