"""Every packet of a connection finds the same flow, and the same exit."""

import select
import socket
from collections import Counter
from contextlib import suppress

from lab.overlay import describe
from lab.processes import eventually
from lab.traffic import open_socket, reaches

SERVERS = "203.0.113.9", "2001:db8::9"
OUTSIDE = ["203.0.113.0/24", "2001:db8::/32"]


def only(link):
    return {"src": "a", "dst": "b", "avoid_links": [each for each in "xyz" if each != link]}


def test_ports_and_sources_pick_a_flow_for_whole_packets_and_fragments(lay):
    flows = [
        {"name": "plain", **only("x")},
        {"name": "calls", **only("y"), "ports": ["udp/5060", "udp/7000-7010", "tcp/5061"]},
        {"name": "guests", **only("z"), "sources": ["10.1.0.2", "fd10:1::2"]},
        {"name": "back", **only("x"), "src": "b", "dst": "a", "ports": ["udp/1-6999"]},
        {"name": "rest", **only("z"), "src": "b", "dst": "a"},
    ]
    lab = lay(describe("a-b:x a-b:y a-b:z", flows=flows))
    lab.sites["a"].ip("address add 10.1.0.2 dev lo", "address add fd10:1::2 dev lo")
    lab.start()
    for version in (4, 6):
        node, guest = (lab.address("a", version, host) for host in (1, 2))
        for how, expected in [
            ({"port": 5061}, {"a>b:x", "b>a:x"}),
            ({"port": 5060}, {"a>b:y", "b>a:x"}),
            ({"port": 7010, "size_bytes": 4000}, {"a>b:y", "b>a:z"}),
            ({"port": 5060, "source": guest}, {"a>b:z", "b>a:x"}),
        ]:
            assert lab.wires_used("a", "b", version, **{"source": node} | how) == expected


def test_a_flow_for_some_sources_leaves_the_others_their_old_way_out(lay):
    guests = {"name": "guests", "src": "a", "dst": "b", "prefixes": ["0.0.0.0/0", OUTSIDE[1]]}
    guests["sources"] = ["10.1.1.0/24", "fd10:1::100/120", "172.16.0.0/24"]
    lab = lay(describe("a-b", flows=[{"src": "*", "dst": "*"}, guests]))
    shop, host = lab.sites["a"], lab.add_host("a")
    shop.ip("route flush to root 172.16.0.0/24", "route add default dev wire0")
    shop.ip("route add ::/0 dev wire0")
    lab.sites["b"].ip(*(f"address add {server} dev lo" for server in SERVERS))
    lab.start()
    for version, server in zip((4, 6), SERVERS, strict=True):
        assert reaches(host, lab.sites["b"], server)
        assert "wire0" in shop.run(f"ip route get {server}")
        assert "wire0" in shop.run(f"ip route get {server} from {lab.address('a', version)}")


def test_a_connection_keeps_its_exit_whatever_it_sends_and_however_weights_move(lay):
    out = {"src": "a", "dst": ["b", "c"], "prefixes": OUTSIDE, "mode": "split"}
    flows = [{"src": "*", "dst": "*"}, out | {"name": "out"}, out | {"name": "ef", "dscp": ["ef"]}]
    lab = lay(describe("a-b a-c", flows=flows))
    lab.sites["a"].sysctl({"net.ipv4.icmp_ratemask": 0, "net.ipv6.icmp.ratelimit": 0})
    listeners = {}
    for name in "bc":
        lab.sites[name].ip(*(f"address add {server} dev lo" for server in SERVERS))
        for server in SERVERS:
            listener = lab.keep(open_socket(lab.sites[name], server))
            listener.bind((server, 9))
            listeners[listener] = name
    lab.start()
    publish = lab.take_over()

    def route(flow, **weights):
        paths = [{"path": ["a", k], "links": [None], "weight": weights[k]} for k in weights]
        publish(flow, paths=paths, path=paths[0]["path"], links=[None], backup=None)

    def connect():
        connections = [lab.keep(open_socket(lab.sites["a"], each)) for each in SERVERS * 20]
        for connection, server in zip(connections, SERVERS * 20, strict=True):
            connection.connect((server, 9))
        return connections

    def exit_of(connection, size_bytes=10, dscp=0):
        connection.setsockopt(socket.IPPROTO_IP, socket.IP_TOS, dscp << 2)
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_TCLASS, dscp << 2)
        connection.send(bytes(size_bytes))
        [listener] = select.select(listeners, [], [], 10)[0]
        assert len(listener.recv(9000)) == size_bytes
        return listeners[listener]

    route("out", b=0.5, c=0.5)
    route("ef", c=1.0)
    old = connect()
    exits = list(map(exit_of, old))
    assert set(exits[::2]) == set(exits[1::2]) == {"b", "c"}
    assert [exit_of(each, size_bytes=4000) for each in old] == exits
    assert [exit_of(each, dscp=46) for each in old] == exits
    assert {exit_of(each, dscp=46) for each in connect()} == {"c"}
    route("out", b=0.99, c=0.01)
    assert list(map(exit_of, old)) == exits
    assert list(map(exit_of, connect())).count("b") > 34

    def errors():
        counts = Counter()
        for name in "bc":
            listed = lab.sites[name].run("nstat -asz IcmpInDestUnreachs Icmp6InDestUnreachs")
            counts[name] = sum(int(line.split()[1]) for line in listed.splitlines()[1:])
        return counts

    # An error about a connection goes where the connection did.
    by_exit = {(name, listener.family): listener for listener, name in listeners.items()}
    for connection, name in zip(old[:12], exits, strict=False):
        before, near = errors(), connection.getsockname()[:2]
        connection.close()
        by_exit[name, connection.family].sendto(b"late", near)
        assert eventually(lambda before=before: errors() - before) == {name: 1}
