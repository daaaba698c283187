"""Debian's root folders, made by debootstrap, and the packages to install in them.

Whatever is downloaded is kept in `CACHE`. Delete that to start afresh.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Callable, Sequence
from hashlib import sha256
from pathlib import Path

from lab.processes import ROOT

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hindsight-lab"
CONSTRAINTS = ROOT / "constraints.txt"
SOURCES = "pyproject.toml", "README.md", "LICENSE", "router", "topologies"
PIP = sys.executable, "-m", "pip"


def run(*line: object, **options: object) -> str:
    """Returns its output, which is shown only if it fails."""
    words = [str(word) for word in line]
    result = subprocess.run(words, capture_output=True, text=True, check=False, **options)
    if result.returncode:
        raise RuntimeError(f"{' '.join(words)}:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")
    return result.stdout


def run_in(root: Path, *line: object) -> str:
    """With none of this machine's settings but its proxies."""
    proxies = {key: value for key, value in os.environ.items() if key.lower().endswith("_proxy")}
    return run("chroot", root, *line, env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", **proxies})


def cached(name: str, recipe: object, make: Callable[[Path], object]) -> Path:
    """The folder that `make` has filled. It is made again if `recipe` has changed since."""
    folder, stamp = CACHE / name, CACHE / f"{name}.recipe"
    digest = sha256(repr(recipe).encode()).hexdigest()
    if not (folder.exists() and stamp.exists() and stamp.read_text() == digest):
        print(f"making {folder}", flush=True)
        stamp.unlink(missing_ok=True)
        run("rm", "-rf", "--one-file-system", folder)
        folder.mkdir(parents=True)
        make(folder)
        stamp.write_text(digest)
    return folder


def bootstrap(root: Path, suite: str, packages: Sequence[str]) -> None:
    debs = CACHE / "debs" / suite
    debs.mkdir(parents=True, exist_ok=True)
    options = "--variant=minbase", f"--cache-dir={debs}", f"--include={','.join(packages)}"
    # In a namespace of their own, its mounts cannot outlive it.
    run("unshare", "--mount", "debootstrap", *options, suite, root, *_mirror())
    run_in(root, "apt-get", "clean")


def build_wheel(folder: Path) -> Path:
    """From a copy, since setuptools leaves files beside its source, and packs stale ones."""
    with tempfile.TemporaryDirectory() as copy:
        run("cp", "-r", *SOURCES, copy, cwd=ROOT)
        run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir", folder, copy)
    [wheel] = folder.glob("*.whl")
    return wheel


def dependencies(python_version: str) -> Path:
    """A folder of the wheels that building and installing the package take, for this Python."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*project["project"]["dependencies"], *project["build-system"]["requires"]]
    options = "--only-binary=:all:", "--python-version", python_version, "-c", CONSTRAINTS
    return cached(
        f"wheels-{python_version}",
        (wanted, CONSTRAINTS.read_text()),
        lambda folder: run(*PIP, "download", *options, "--dest", folder, *wanted),
    )


def _mirror() -> list[str]:
    """The one that apt takes Debian from here, or none for debootstrap's own."""
    return run("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian").split()[:1]
