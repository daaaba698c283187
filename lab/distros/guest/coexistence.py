"""What worked on the host before the agent, which takes connection tracking and NAT."""

import socket

from lab.distros.guest.testbed import Testbed
from lab.namespaces import Namespace
from lab.processes import eventually
from lab.traffic import open_socket, reaches

CALLERS = "192.0.2.77", "198.51.100.77"
"""The agent's default route holds the first, and a flow's own prefix the second."""
MASQUERADE = """
table ip containers {
    chain sent { type nat hook postrouting priority 100; ip saddr 172.17.0.0/24 masquerade; }
}
"""


def replies_leave_by_the_uplink_that_was_called(lab: Testbed) -> None:
    outside, (address, _) = lab.sites["hq"], lab.direct.addresses
    for caller in CALLERS:
        outside.ip(f"address add {caller} dev lo")
        try:
            for kind in (socket.SOCK_STREAM, socket.SOCK_DGRAM):
                with (
                    open_socket(lab.here, address, kind) as server,
                    open_socket(outside, address, kind) as client,
                ):
                    # So it hears only what comes back over the wire.
                    client.setsockopt(
                        socket.SOL_SOCKET, socket.SO_BINDTODEVICE, lab.direct.device.encode()
                    )
                    client.bind((caller, 0))
                    _exchange(client, server, address)
        finally:
            outside.ip(f"address delete {caller}/32 dev lo")


def masqueraded_containers_reach_other_sites(lab: Testbed) -> None:
    with Namespace("container") as container:
        lab.here.ip(
            f"link add docker0 up type veth peer name eth0 netns {container.name}",
            "address add 172.17.0.1/24 dev docker0",
        )
        container.ip("address add 172.17.0.2/24 dev eth0", "link set eth0 up")
        container.ip("route add default via 172.17.0.1")
        lab.here.run("nft -f -", MASQUERADE)
        try:
            # A connection keeps the address that it first got, so each try is a new one.
            eventually(lambda: reaches(container, lab.sites["hq"], lab.address("hq"), 1))
        finally:
            lab.here.run("nft delete table ip containers")


def _exchange(client: socket.socket, server: socket.socket, address: str) -> None:
    """The server is bound to no address, so the agent's routes would choose its source."""
    server.bind(("", 0))
    for end in (client, server):
        end.settimeout(5)
    if server.type == socket.SOCK_STREAM:
        server.listen()
    client.connect((address, server.getsockname()[1]))
    if server.type == socket.SOCK_DGRAM:
        client.send(b"hello")
        server.sendto(*server.recvfrom(100))
        assert client.recv(100) == b"hello"
