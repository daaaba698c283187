"""Upgrade a running network from an earlier commit, the daemon first and then one node at a time.

Traffic runs all the while. After each stage the link in use is cut, to see that it fails over.
Usage, as root: python -m lab.upgrade COMMIT
"""

import signal
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path
from time import monotonic, sleep

from lab.overlay import Overlay, describe
from lab.processes import ROOT, eventually

PERIOD_SECONDS = 0.005
DELAYS_MS = {"a-b": 2, "b-d": 2, "a-c": 10, "c-d": 10}


def upgrade(lab: Overlay, old_code: Path) -> None:
    lab.start_broker()
    lab.daemon = lab.another_daemon("state", cwd=old_code)
    for site in lab.sites:
        lab.start_agent(site, cwd=old_code)
    lab.settle()
    print(f"{'stage':8} {'dark in the upgrade':>20} {'dark after a cut':>18}")
    total_seconds = 0.0
    for stage in ("none", "daemon", "b", "a", "d", "c"):
        with ExitStack() as stack:
            streams = [
                stack.enter_context(lab.stream(*ends, period_seconds=PERIOD_SECONDS))
                for ends in ("ad", "bc")
            ]
            assert all(stream.flows() for stream in streams)
            _replace(lab, stage)
            sleep(3)
        dark_seconds = PERIOD_SECONDS * max(stream.lost for stream in streams)
        total_seconds += dark_seconds
        after_cut_seconds = max(_fail_over(lab), _fail_over(lab))  # By way of each relay.
        print(f"{stage:8} {dark_seconds:18.3f} s {after_cut_seconds:16.3f} s", flush=True)
    print(f"{'in all':8} {total_seconds:18.3f} s")
    problems = {site: lab.report(site)["problems"] for site in lab.sites}
    assert not any(problems.values()), problems


def _replace(lab: Overlay, stage: str) -> None:
    if stage == "daemon":
        lab.daemon.stop(signal.SIGTERM)
        lab.start_daemon()
    elif stage in lab.agents:
        lab.agents[stage].stop(signal.SIGTERM)
        lab.start_agent(stage)
    lab.settle()
    with lab.home.inside():
        eventually(lambda: lab.daemon.metric("router_agents", state="ok") == len(lab.sites))


def _fail_over(lab: Overlay) -> float:
    with lab.stream("a", "d", period_seconds=PERIOD_SECONDS) as stream:
        sleep(1)
        relay = lab.path("a-d").split()[1]
        cut_at, wire = monotonic(), lab.wires[f"{relay}-d"]
        wire.cut()
        assert stream.flows()
    wire.mend()
    sleep(3)
    return stream.dark_seconds(cut_at)


def main(commit: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, old_code = Path(name), Path(name, "old")
        old_code.mkdir()
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", commit, "router"])
        subprocess.run(["tar", "-x", "-C", old_code], input=archive, check=True)
        with Overlay(folder, describe(" ".join(DELAYS_MS)), broker_at="d") as lab:
            for word, wire in lab.connect().wires.items():
                wire.set(delay_ms=DELAYS_MS[word])
            upgrade(lab, old_code)


if __name__ == "__main__":
    main(*sys.argv[1:])
