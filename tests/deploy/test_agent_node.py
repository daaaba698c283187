"""The agent's unit and firewall lines, in network namespaces."""

import re
import shlex
import signal
import socket
from string import Template

import pytest

from lab.namespaces import Namespace
from lab.processes import ROOT, ROUTER, Process, eventually

pytestmark = [pytest.mark.namespaces, pytest.mark.needs("nft", "setpriv")]

FIREWALL = ROOT / "deploy/agent/firewall.nft"
UNIT = (ROOT / "deploy/systemd/router-agent.service").read_text().replace("\\\n", "")
OUTPUT_CHAIN = (
    "chain output { type filter hook output priority filter; policy drop; jump hindsight_output; }"
)
[MANUALS_RULES] = re.findall(r"```nft\n(.+?)```", (ROOT / "docs/deploy.md").read_text(), re.DOTALL)
RULES = MANUALS_RULES.replace("/etc/router/firewall.nft", str(FIREWALL))
RULES += f"table inet filter {{\n{OUTPUT_CHAIN}\n}}\n"
NETWORK = """
nodes:
  shop: {address: 100.64.0.1, prefixes: [10.1.0.0/24]}
  hq: {address: 100.64.0.2}
links: all
flows:
  - {src: shop, dst: hq, prefixes: [0.0.0.0/0]}
  - {src: hq, dst: shop}
"""


def as_the_unit_runs_it(folder, node):
    """Its command, with no capabilities but its own."""
    settings = dict(re.findall(r"^(\w+)=(.*)", UNIT, re.MULTILINE))
    command = Template(settings["ExecStart"]).substitute(
        NODE=node,
        BROKER="mqtt://127.0.0.1",
        NETWORK=folder / "network.yaml",
        OPTIONS="",
        CREDENTIALS_DIRECTORY=folder,
    )
    _, *arguments = shlex.split(command.replace("%S", f"{folder}/{node}"))
    kept = settings["CapabilityBoundingSet"].lower().replace("cap_", "+").split()
    assert kept == ["+net_admin", "+net_raw"]
    bounds = f"--bounding-set=-all,{','.join(kept)}"
    return "setpriv", "--no-new-privs", "--inh-caps=-all", bounds, *ROUTER, *arguments


def test_the_firewall_lines_are_valid_alone_and_as_their_comment_says_to_use_them():
    with Namespace("firewall") as namespace:
        for rules in (FIREWALL.read_text(), RULES):
            assert namespace.run("nft -c -f -", rules) == ""


def test_a_host_reaches_an_exit_through_the_firewalls_even_once_the_units_stop(tmp_path, keep):
    host, shop, hq, world = (keep(Namespace(name)) for name in ("host", "shop", "hq", "world"))
    for here, there, device, near, far in (
        (shop, host, "lan0", "10.1.0.1", "10.1.0.2"),
        (shop, hq, "link0", "100.64.0.1", "100.64.0.2"),
        (hq, world, "wan0", "192.0.2.1", "192.0.2.2"),
    ):
        here.ip(f"link add {device} type veth peer name {device} netns {there.name}")
        for end, address in ((here, near), (there, far)):
            end.ip(f"address add {address}/24 dev {device}", f"link set {device} up")
    host.ip("route add default via 10.1.0.1")
    (tmp_path / "network.yaml").write_text(NETWORK)
    (tmp_path / "password").write_text("unused")
    agents = []
    for name, node in (("shop", shop), ("hq", hq)):
        node.sysctl({"net.ipv4.ip_forward": 1})
        node.run("nft -f -", RULES)
        line = node.line(*as_the_unit_runs_it(tmp_path, name))
        agents.append(keep(Process(line, tmp_path / f"{name}.log")).start())
    with host.inside():
        client = keep(socket.socket(type=socket.SOCK_DGRAM))
    with world.inside():
        server = keep(socket.socket(type=socket.SOCK_DGRAM))
    server.bind(("192.0.2.2", 7))
    for each in (client, server):
        each.settimeout(0.2)

    def seen_from(message):
        """The address that the server saw, if the message went there and back."""
        client.sendto(message, server.getsockname())
        try:
            received, sender = server.recvfrom(100)
            server.sendto(received, sender)
            while client.recv(100) != message:
                pass
        except TimeoutError:
            return None
        return sender[0]

    assert eventually(lambda: seen_from(b"running")) == "192.0.2.1"
    assert [agent.stop(signal.SIGTERM) for agent in agents] == [0, 0]
    assert eventually(lambda: seen_from(b"stopped")) == "192.0.2.1"
    shop.run("nft -f -", RULES)
    assert eventually(lambda: seen_from(b"firewall loaded again"), 5) == "192.0.2.1"
