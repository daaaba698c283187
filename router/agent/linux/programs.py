"""Running `ip`, `nft`, `tc` and `wg`."""

import json
import re
import shutil
import subprocess
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from router.agent.linux.names import PORT

COMMAND_SECONDS = 60
PACKAGES = {"ip": "iproute2", "nft": "nftables", "tc": "iproute2", "wg": "wireguard-tools"}
CAPABILITIES = {"CAP_NET_ADMIN": 12, "CAP_NET_RAW": 13}
ADVICE = {
    "qdisc kind is unknown": "the kernel needs its sch_htb and sch_tbf modules",
    "Unknown device type": "the kernel needs its vxlan and veth modules",
    "Address already in use": f"something else has UDP port {PORT}",
    "File exists": "something that the agent did not make has that name, or that tunnel",
    "No such file or directory": "the kernel may lack one of nf_tables, its netdev and inet"
    " families, nft_fwd_netdev, nft_dup_netdev, nft_numgen, nft_hash, nft_limit, nft_counter,"
    " nft_objref and nft_fib_inet",
    "not supported": "the kernel needs its nf_tables module, with the netdev and inet families",
}

Listing = list[dict[str, Any]]
"""As `ip -json -Numeric` prints it."""


class KernelError(Exception):
    """Its message names what is missing, or what the kernel refused."""


class Programs:
    def __init__(self, *, is_dry_run: bool = False) -> None:
        """In a dry run, changes are printed in place of being made."""
        self.is_dry_run = is_dry_run
        self.recent_nft_pids: deque[int] = deque(maxlen=64)
        """By which the agent knows its own commits among the kernel's events."""
        for program in ("ip", "nft"):
            path_of(program)
        missing = missing_capabilities()
        if missing and not is_dry_run:
            raise KernelError(
                f"the agent needs {' and '.join(missing)}; run it as root, or by its unit"
            )

    def read(self, program: str, *words: str, text: str = "") -> str:
        """What it printed, even if it failed: what is asked about may be gone or switched off."""
        return self._run(program, words, text, may_fail=True)

    def listing(self, *words: str) -> Listing:
        return list(json.loads(self.read("ip", "-json", "-Numeric", *words) or "[]"))

    def change_ip(self, commands: Sequence[str], version: int = 4) -> None:
        """Makes all the changes that it can, and then raises if any failed."""
        if self.is_dry_run:
            print("".join(f"ip -{version} {command}\n" for command in commands), end="")
        elif commands:
            self._run("ip", [f"-{version}", "-force", "-batch", "-"], "\n".join(commands))

    def change_tc(self, commands: Sequence[str]) -> None:
        """Stops at the first that fails, and raises."""
        self._run("tc", ["-batch", "-"], "\n".join(commands))

    def change_nft(self, commands: Sequence[str]) -> None:
        """Makes all of the changes at once, or none."""
        script = "".join(f"{command}\n" for command in commands)
        if commands and self.is_dry_run:
            print(f"nft -f - <<'END'\n{script}END")
        elif commands:
            self._run("nft", ["-f", "-"], script)

    def _run(self, program: str, words: Sequence[str], text: str, *, may_fail: bool = False) -> str:
        line, pipe = [path_of(program), *words], subprocess.PIPE
        try:
            with subprocess.Popen(line, stdin=pipe, stdout=pipe, stderr=pipe, text=True) as child:
                if program == "nft":
                    self.recent_nft_pids.append(child.pid)
                try:
                    output, errors = child.communicate(text, COMMAND_SECONDS)
                finally:
                    child.kill()
        except (OSError, subprocess.TimeoutExpired) as error:
            raise KernelError(f"cannot run {program}: {error}") from None
        if child.returncode and not may_fail:
            complaint = " ".join(errors.replace("^", "").split())[:400]
            advice = next((f"; {cure}" for sign, cure in ADVICE.items() if sign in complaint), "")
            raise KernelError(f"{program} failed: {complaint}{advice}")
        return output


def missing_capabilities() -> list[str]:
    [held] = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
    return [name for name, bit in CAPABILITIES.items() if not int(held, 16) >> bit & 1]


def path_of(program: str) -> str:
    if path := shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin"):
        return path
    raise KernelError(f"the program {program} is missing; install {PACKAGES[program]}")
