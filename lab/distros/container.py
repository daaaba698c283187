"""Builds `deploy/Dockerfile` with podman, and checks the daemon in it.

The base image is made here, so no registry is asked. podman has a store of its own, and runs in a
network namespace that has only loopback.
"""

import json
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from lab.brokers import Broker
from lab.client import Client
from lab.daemon import fetch
from lab.distros.roots import bootstrap, cached, dependencies, run, run_in
from lab.namespaces import Namespace
from lab.processes import ROOT, eventually

SUITE, PYTHON_VERSION = "bookworm", "3.11"
BASE, IMAGE, NAME = "localhost/base", "localhost/hindsight-router", "router"
USER, PORT, BROKER_PORT = 10001, 9477, 1883
NETWORK = {
    "interval": 0.2,
    "links": [{"src": "a", "dst": "z", "id": link} for link in "xy"],
    "flows": [{"name": "f", "src": "a", "dst": "z"}],
}
OPTIONS = (
    *("--events-backend=none", "--cgroup-manager=cgroupfs"),
    "--runtime=runc",  # It is Docker's too.
    *("--storage-driver=overlay", "--storage-opt=overlay.skip_mount_home=true"),
)
VOLUME_SOURCE = '{{range .Mounts}}{{if eq .Type "volume"}}{{.Source}}{{end}}{{end}}'
LIMITS = "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024"
"""By default podman asks for more than some machines allow."""
CONFINEMENT = "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"
"""As in `deploy/compose.yaml`."""


class Podman:
    def __init__(self, folder: Path) -> None:
        places = (f"--{each}={folder / each}" for each in ("root", "runroot", "tmpdir"))
        self._line = "podman", *places, *OPTIONS

    def __call__(self, *words: object) -> str:
        return run(*self._line, *words).strip()

    def is_healthy(self) -> bool:
        try:
            self("healthcheck", "run", NAME)
        except RuntimeError as error:
            assert "unhealthy" in str(error), error
            return False
        return True


def base_root() -> Path:
    """Like the image `python:slim`, it has `python` and `pip` in /usr/local."""

    def make(root: Path) -> None:
        bootstrap(root, SUITE, ["python3-venv"])
        run_in(root, "python3", "-m", "venv", "/usr/local")
        (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")

    return cached("container-base", SUITE, make)


def build(podman: Podman, root: Path, wheels: Path, folder: Path) -> None:
    archive = folder / "base.tar"
    run("tar", "--create", "--file", archive, "--directory", root, ".")
    podman("import", "--change", "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin", archive, BASE)
    # An image in podman's own format has no health check.
    options = "--format=docker", "--pull=never", "--network=host", f"--volume={wheels}:/wheels:ro"
    podman("build", *options, "--from", BASE, "-t", IMAGE, "-f", ROOT / "deploy/Dockerfile", ROOT)


@contextmanager
def running(podman: Podman, folder: Path) -> Iterator[None]:
    settings = folder / "settings"
    settings.mkdir(mode=0o755)
    (settings / "network.yaml").write_text(json.dumps(NETWORK))
    options = "--detach", "--name", NAME, "--network=host", f"--volume={settings}:/etc/router:ro"
    daemon = "run", "/etc/router/network.yaml", "--broker=mqtt://127.0.0.1"
    daemon += f"--listen=0.0.0.0:{PORT}", "--state-dir=/var/lib/router/state"
    try:
        podman("run", *options, *LIMITS, *CONFINEMENT, IMAGE, *daemon)
        yield
    finally:
        podman("rm", "--force", "--ignore", "--volumes", "--time=0", NAME)


def check(podman: Podman, client: Client) -> Iterator[str]:
    """Yields what it has found to be so."""

    def takes(link: str, **delays_ms: float) -> bool:
        ends = {"src": "a", "dst": "z"}
        client.send([ends | {"link": each, "delay_ms": ms} for each, ms in delays_ms.items()])
        return client.route()["links"] == [link]

    eventually(lambda: fetch(PORT, "/readyz")[0] == 200, 180)
    assert "<html" in fetch(PORT, "/")[1]
    yield "it serves its page"

    eventually(lambda: takes("x", x=10, y=50), 120)
    eventually(lambda: takes("y", x=200, y=50), 120)
    assert podman("exec", NAME, "router", "status")
    yield "it routes through a broker"

    process = Path("/proc", podman("inspect", "--format={{.State.Pid}}", NAME))
    assert f"Uid:\t{USER}\t{USER}\t" in (process / "status").read_text()
    eventually(lambda: any((process / "root/var/lib/router/kernels").rglob("*.nbc")), 120)
    yield f"it runs as the user {USER}, and keeps its compiled kernels in its volume"

    assert podman.is_healthy()
    podman("kill", f"--signal={signal.SIGSTOP}", NAME)
    assert not podman.is_healthy()
    podman("kill", f"--signal={signal.SIGCONT}", NAME)
    assert podman.is_healthy()
    yield "its health check passes, and fails while it is frozen"

    podman("stop", "--time=60", NAME)
    assert podman("inspect", "--format={{.State.ExitCode}}", NAME) == "0"
    volume = Path(podman("inspect", f"--format={VOLUME_SOURCE}", NAME))
    assert any((volume / "state").iterdir())
    podman("start", NAME)
    eventually(lambda: fetch(PORT, "/readyz")[0] == 200, 180)
    eventually(lambda: takes("x", x=10, y=300), 120)
    yield "it stops cleanly, and routes again from its saved state"


def main() -> None:
    root, wheels = base_root(), dependencies(PYTHON_VERSION)
    with ExitStack() as stack:
        keep = stack.enter_context
        folder = Path(keep(tempfile.TemporaryDirectory()))
        keep(keep(Namespace("container")).inside())
        podman = Podman(folder)
        build(podman, root, wheels, folder)
        print("ok  the image builds", flush=True)
        keep(Broker(folder, f"listener {BROKER_PORT}\nallow_anonymous true", BROKER_PORT)).start()
        client = keep(Client(BROKER_PORT, "router/routes/#"))
        keep(running(podman, folder))
        for finding in check(podman, client):
            print(f"ok  {finding}", flush=True)


if __name__ == "__main__":
    main()
