"""Boots each release of Debian twice, with the built package, and checks it there."""

import argparse
import sys
import tempfile
from pathlib import Path
from time import monotonic

from lab.distros import image, machine
from lab.distros.roots import CACHE, build_wheel

GUEST = f"{image.FULL_INSTALL}/bin/python -m lab.distros.guest"
BOOTS = "first", "second"


def main() -> int:
    releases = {release.number: release for release in image.RELEASES}
    parser = argparse.ArgumentParser(prog="python -m lab.distros", description=__doc__)
    parser.add_argument("--debian", nargs="+", type=int, choices=releases, default=list(releases))
    parser.add_argument("--only", nargs="+", default=[], metavar="WORD", help="in a check's name")
    arguments = parser.parse_args()
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        wheel = build_wheel(Path(folder))
        results = [check(releases[number], wheel, arguments.only) for number in arguments.debian]
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


def check(release: image.Release, wheel: Path, words: list[str]) -> bool:
    def show(line: str) -> None:
        print(f"Debian {release.number} {monotonic() - started_at:5.0f} s  {line}", flush=True)

    started_at = monotonic()
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # Hard links cannot leave its disk.
        built = image.build(release, wheel, Path(folder))
        results = [machine.boot(built, " ".join([GUEST, boot, *words]), show) for boot in BOOTS]
    return all(results)


if __name__ == "__main__":
    sys.exit(main())
