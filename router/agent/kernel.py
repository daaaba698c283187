"""The only place that reads or changes the kernel's network. Its calls block."""

import json
import re
import shutil
import socket
import subprocess
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from ipaddress import ip_address
from itertools import product
from pathlib import Path
from typing import Any

from router.agent.changes import PROTOCOL, Found, bypasses_in, removal_commands
from router.agent.rules import TABLE, removal_script
from router.agent.site import Tunnel

COMMAND_SECONDS = 60
PACKAGES = {"ip": "iproute2", "nft": "nftables", "wg": "wireguard-tools"}
CAPABILITIES = {"CAP_NET_ADMIN": 12, "CAP_NET_RAW": 13}
USERSPACE_WIREGUARD = Path("/var/run/wireguard")
_LINK_EVENTS = 0x1 | 0x10 | 0x40 | 0x80 | 0x100 | 0x400 | 1 << 18
"""Netlink's groups for links, and for the addresses, routes and rules of both IP versions."""
_NETLINK_NETFILTER, _NFTABLES_EVENTS, _NEW_GENERATION = 12, 1 << 6, 0x0A0F
_SO_RCVBUFFORCE = 33
_ADVICE = {
    "Unknown device type": "the kernel needs its vxlan and veth modules",
    "Address already in use": "something else has UDP port 9479",
    "File exists": "something that the agent did not make has that name, or that tunnel",
    "No such file or directory": "the kernel may lack one of nf_tables, its netdev and inet"
    " families, nft_fwd_netdev, nft_numgen, nft_hash and nft_fib_inet",
    "not supported": "the kernel needs its nf_tables module, with the netdev and inet families",
}


class KernelError(Exception):
    """Its message names what is missing, or what the kernel refused."""


class Kernel:
    def __init__(self, *, is_dry_run: bool = False) -> None:
        """In a dry run, changes are printed in place of being made."""
        self._is_dry_run = is_dry_run
        for program in ("ip", "nft"):
            _path_of(program)
        [held] = re.findall(r"CapEff:\s*(\w+)", Path("/proc/self/status").read_text())
        missing = [name for name, bit in CAPABILITIES.items() if not int(held, 16) >> bit & 1]
        self._may_read_rules = "CAP_NET_ADMIN" not in missing
        if missing and not is_dry_run:
            raise KernelError(
                f"the agent needs {' and '.join(missing)}; run it as root, or by its unit"
            )

    def survey(self, tunnels: Iterable[Tunnel] = ()) -> Found:
        links = _listing("-details", "address")
        routes, rules = {}, {}
        for version in (4, 6):
            own = f"-{version}", "route", "show", "table", "all", "protocol", str(PROTOCOL)
            routes[version] = _listing(*own, may_fail=True)  # IPv6 may be switched off.
            listed = _listing(f"-{version}", "rule", may_fail=True)
            rules[version] = [rule for rule in listed if rule.get("protocol") == str(PROTOCOL)]
        questions = "".join(f"route get {each.far} from {each.near}\n" for each in tunnels)
        answers = _run("ip", "-json", "-force", "-batch", "-", text=questions, may_fail=True)
        ways, path_mtus = {}, {}
        for way in (way for line in answers.splitlines() for way in json.loads(line)):
            ways[ip_address(way["from"]), ip_address(way["dst"])] = way["dev"]
            if mtu := way.get("metrics", [{}])[0].get("mtu"):
                path_mtus[ip_address(way["dst"])] = mtu
        ports = self._wireguard_ports(links)
        peers = "".join(_run("wg", "show", name, "endpoints", may_fail=True) for name in ports)
        hosts = re.findall(r"\t\[?([\da-f:.]+)\]?:\d+$", peers, re.MULTILINE)
        has_ipv6 = _setting("ipv6/conf/default/disable_ipv6") == "0"
        endpoints = list(map(ip_address, hosts))
        bypasses = frozenset(
            prefix
            for name, version in product(ports.keys() & ways.values(), ("-4", "-6"))
            for prefix in bypasses_in(
                _listing(version, "route", "show", "dev", name, may_fail=True)
            )
        )
        return Found(links, routes, rules, ways, ports, endpoints, path_mtus, has_ipv6, bypasses)

    def chains(self) -> list[str]:
        """Those of the forwarding table."""
        if not self._may_read_rules:
            return []
        listing = json.loads(_run("nft", "--json", "list", "chains", "netdev"))["nftables"]
        chains = (each["chain"] for each in listing if "chain" in each)
        return [
            each["name"]
            for each in chains
            if each["table"] == TABLE and each["name"].isidentifier()
        ]

    def ip(self, commands: Sequence[str], version: int = 4) -> None:
        """Makes all the changes that it can, and then raises if any failed."""
        if commands and self._is_dry_run:
            print("".join(f"ip -{version} {command}\n" for command in commands), end="")
        elif commands:
            _run("ip", f"-{version}", "-force", "-batch", "-", text="\n".join(commands))

    def nft(self, script: str) -> None:
        """Makes all of the changes at once, or none."""
        if self._is_dry_run:
            print(f"nft -f - <<'END'\n{script}END")
        else:
            _run("nft", "-f", "-", text=script)

    def remove(self) -> None:
        found = self.survey()
        for version in (6, 4):
            self.ip(removal_commands(found, version), version)
        self.nft(removal_script())

    def _wireguard_ports(self, links: list[Any]) -> dict[str, int]:
        ports = {}
        for link in links:
            name, kind = link["ifname"], link.get("linkinfo", {}).get("info_kind")
            if kind == "wireguard" or (
                kind == "tun" and (USERSPACE_WIREGUARD / f"{name}.sock").exists()
            ):
                port = _run("wg", "show", name, "listen-port", may_fail=True).strip()
                # A socket that nothing answers on was left behind, and proves nothing.
                if port.isdecimal() or kind == "wireguard":
                    ports[name] = int(port or 0)
        return ports


def event_sockets() -> tuple[socket.socket, socket.socket]:
    """Each becomes readable on a change: of links, addresses, routes or rules, and of nftables."""
    sockets = []
    for protocol, groups in (
        (socket.NETLINK_ROUTE, _LINK_EVENTS),
        (_NETLINK_NETFILTER, _NFTABLES_EVENTS),
    ):
        sockets.append(
            socket.socket(socket.AF_NETLINK, socket.SOCK_RAW | socket.SOCK_NONBLOCK, protocol)
        )
        enlarge_buffer(sockets[-1])
        sockets[-1].bind((0, groups))
    return sockets[0], sockets[1]


def enlarge_buffer(receiver: socket.socket) -> None:
    with suppress(PermissionError):  # In a user namespace, the usual size must do.
        receiver.setsockopt(socket.SOL_SOCKET, _SO_RCVBUFFORCE, 4 * 2**20)


def drain(events: socket.socket) -> int:
    """Returns how many commits of nftables were among them."""
    commits = 0
    while True:
        try:
            commits += int.from_bytes(events.recv(6)[4:], sys.byteorder) == _NEW_GENERATION
        except BlockingIOError:
            return commits
        except OSError:  # Some were lost, and only a large commit makes that many.
            commits += 1


def device_counters() -> dict[str, tuple[int, int, int, int]]:
    """By device: bytes and packets in, then out."""
    counters = {}
    for line in Path("/proc/self/net/dev").read_text().splitlines()[2:]:
        name, _, figures = line.partition(":")
        fields = figures.split()
        counters[name.strip()] = int(fields[0]), int(fields[1]), int(fields[8]), int(fields[9])
    return counters


def is_forwarding(version: int) -> bool:
    return _setting(f"ipv{version}/conf/all/forwarding") not in ("0", None)


def claim_namespace() -> socket.socket:
    """An abstract socket belongs to a network namespace, and goes when its process does."""
    claim = socket.socket(socket.AF_UNIX)
    try:
        claim.bind("\0hindsight-router-agent")
    except OSError:
        raise KernelError("an agent is running here already; stop it first") from None
    return claim


def _setting(name: str) -> str | None:
    with suppress(OSError):
        return Path("/proc/sys/net", name).read_text().strip()
    return None


def _listing(*words: str, may_fail: bool = False) -> list[Any]:
    return list(json.loads(_run("ip", "-json", "-Numeric", *words, may_fail=may_fail) or "[]"))


def _path_of(program: str) -> str:
    if path := shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin"):
        return path
    raise KernelError(f"the program {program} is missing; install {PACKAGES[program]}")


def _run(program: str, *words: str, text: str = "", may_fail: bool = False) -> str:
    line = [_path_of(program), *words]
    try:
        result = subprocess.run(
            line, input=text, capture_output=True, text=True, timeout=COMMAND_SECONDS, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise KernelError(f"cannot run {program}: {error}") from None
    if result.returncode and not may_fail:
        complaint = " ".join(result.stderr.replace("^", "").split())[:400]
        advice = next((f"; {text}" for sign, text in _ADVICE.items() if sign in complaint), "")
        raise KernelError(f"{program} failed: {complaint}{advice}")
    return result.stdout
