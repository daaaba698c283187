"""Strangers stay out of the tunnels, and the tunnels stay out of the open."""

import socket
import struct
import subprocess
from contextlib import suppress

import pytest

from lab.namespaces import Namespace
from lab.overlay import describe
from lab.traffic import open_socket
from lab.wires import Wire
from router.agent.core.numbers import vni_of
from router.agent.linux.names import PORT
from router.protocol.names import LinkKey

IP_TRANSPARENT = 19


def tunnelled(vni, dst, port, text):
    """A datagram from fd10:1::1 as an agent's kernel wraps it for its last hop."""
    ends = socket.inet_pton(socket.AF_INET6, "fd10:1::1") + socket.inet_pton(socket.AF_INET6, dst)
    size = 8 + len(text)
    words = ends + struct.pack("!HH3H", size, socket.IPPROTO_UDP, 9, port, size) + text
    checksum = 0xFFFF - int.from_bytes(words + bytes(len(text) % 2)) % 0xFFFF
    udp = struct.pack("!4H", 9, port, size, checksum) + text
    inner = struct.pack("!IHBB", 6 << 28, size, socket.IPPROTO_UDP, 64) + ends + udp
    return struct.pack("!II", 1 << 27, vni << 8) + bytes(12) + b"\x86\xdd" + inner


def test_only_the_far_end_is_heard_and_only_for_what_the_node_owns(lay, keep):
    lab = lay(describe("a-b"))
    site, stranger = lab.sites["b"], keep(Namespace("stranger"))
    site.sysctl({"net.ipv4.conf.all.rp_filter": 0, "net.ipv4.conf.default.rp_filter": 0})
    site.ip("address add fd77::1 dev lo")
    Wire(lab.relay, "side", (stranger, site), ("192.168.7.1", "172.16.0.2")).as_veth()
    lab.sites["a"].ip("address add 172.16.0.77 dev lo")
    lab.start()
    vni = vni_of(LinkKey("a", "b"))
    listener = keep(open_socket(site, "::"))
    listener.bind(("::", 7000))

    def send(namespace, source, dst, text):
        with open_socket(namespace, source) as sender:
            sender.setsockopt(socket.SOL_IP, IP_TRANSPARENT, 1)
            sender.bind((source, 0))
            sender.sendto(tunnelled(vni, dst, 7000, text), ("172.16.0.2", PORT))

    send(stranger, "192.168.7.1", "fd10:2::1", b"from a stranger")
    send(stranger, "172.16.0.1", "fd10:2::1", b"from the far address, on another interface")
    send(lab.sites["a"], "172.16.0.1", "fd77::1", b"to an address that the file does not give it")
    send(lab.sites["a"], "172.16.0.1", "fd10:2::1", b"proper")
    listener.settimeout(10)
    heard = [listener.recv(100)]
    listener.settimeout(0.2)
    with suppress(TimeoutError):
        heard.append(listener.recv(100))
    assert heard == [b"proper"]


@pytest.mark.parametrize("is_trusted", [False, True])
def test_a_public_address_in_the_open_is_refused_unless_it_is_trusted(lay, is_trusted):
    description = describe("a-b")
    description["links"][0] |= {"addresses": ["11.0.0.1", "11.0.0.2"], "trusted": is_trusted}
    lab = lay(description)
    if is_trusted:
        assert lab.start().wires_used("a", "b") == {"a>b", "b>a"}
        return
    line = lab.agent_line("a", lab.file)
    result = subprocess.run(line, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 2
    assert "does not go through WireGuard" in result.stderr
    assert "hindsight" not in lab.sites["a"].run("ip link")
