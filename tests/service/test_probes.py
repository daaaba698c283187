import json

import pytest

from lab.synthetic.networks import Driven
from router.errors import InputError
from router.protocol.measurements import Measurement, RejectedError
from router.service.probes import atlas, fping, telegraf
from router.service.probes.entries import use_known_names

TAGS = {"host": "a", "url": "z"}


@pytest.mark.parametrize(
    ("fields", "delay_ms", "loss"),
    [
        ({"average_response_ms": 23.0, "percent_packet_loss": 0, "result_code": 0}, 11.5, None),
        ({"average_response_ms": 8, "percent_packet_loss": 25}, 4, 0.25),
        ({"percent_packet_loss": 100, "result_code": 0}, None, None),
        ({"result_code": 1}, None, None),
        ({"average_response_ms": 0, "result_code": 2}, None, None),
        (
            {"average_response_ms": 0, "percent_packet_loss": 0, "percent_reply_loss": 100},
            None,
            None,
        ),
    ],
)
def test_telegraf_says_the_same_in_every_form(fields, delay_ms, loss):
    expected = Measurement("a", "z", delay_ms, loss, time=1_798_700_000, probe="z")
    listed = ",".join(f"{k}={v}{'i' * isinstance(v, int)}" for k, v in fields.items())
    line = f"ping,host=a,url=z {listed} 1798700000000000000\n"
    metric = {"name": "ping", "tags": TAGS, "fields": fields, "timestamp": 1_798_700_000}
    assert telegraf.decode_lines(line.encode() * 2) == [expected] * 2
    assert telegraf.decode_json(json.dumps(metric).encode()) == [expected]
    assert telegraf.decode_json(json.dumps({"metrics": [metric] * 2}).encode()) == [expected] * 2


def test_line_protocol_escapes_other_metrics_and_bad_lines():
    odd, bad = telegraf.decode_lines(
        b'ping,host=S\xc3\xa3o\\ Paulo\\,1,link=lte,url=z note="a, b=c",average_response_ms=4\n'
        b"cpu,host=a usage=3 1\n"
        b"ping,host=a,url=z average_response_ms\n"
    )
    assert odd == Measurement("São Paulo,1", "z", 2, link="lte", probe="z")
    assert isinstance(bad, RejectedError)


RESULT = {
    "prb_id": 7,
    "from": "192.0.2.1",
    "dst_addr": "192.0.2.2",
    "dst_name": "z",
    "timestamp": 5,
}


@pytest.mark.parametrize(
    ("figures", "delay_ms", "loss"),
    [
        ({"avg": 30.0, "sent": 4, "rcvd": 3}, 15, 0.25),
        ({"avg": -1, "sent": 3, "rcvd": 0}, None, None),
        ({"avg": -1, "sent": 0, "rcvd": 0}, None, None),
    ],
)
def test_atlas_figures(figures, delay_ms, loss):
    [found] = atlas.decode(json.dumps(RESULT | figures).encode())
    assert (found.delay_ms, found.loss, found.sent) == (delay_ms, loss, figures["sent"] or None)
    use_known_names([found], {"192.0.2.1", "z"}.__contains__)
    assert (found.src, found.dst, found.probe, found.time) == ("192.0.2.1", "z", "7 192.0.2.2", 5)


@pytest.mark.parametrize(
    "fields",
    [
        {"fw": 1, "addr": "b", "name": "z", "avg": 30, "sent": 3, "rcvd": 2},
        {"fw": 4400, "addr": "b", "name": "z", "avg": "30", "sent": "3", "rcvd": "2", "min": None},
        {"fw": 4460, "type": "ping", "addr": "b", "dst_addr": "b", "dst_name": "z"}
        | {"result": [{"rtt": 20}, {"rtt": 90, "dup": 1}, {"error": "sendto"}, {"rtt": 40}]},
    ],
)
def test_atlas_pings_from_each_firmware(fields):
    found = atlas.from_result({"prb_id": 7, **fields})
    assert (found.dst, found.dst_aliases, found.delay_ms, found.sent) == ("b", ("z",), 15, 3)
    assert found.loss == pytest.approx(1 / 3)


@pytest.mark.parametrize(
    "fields",
    [
        {"fw": 1, "result": "traceroute to 192.0.2.2"},
        {"fw": 4400, "name": "z", "result": {"rt": 3.1}},
        {"fw": 5020, "type": "ntp", "result": [{"rtt": 0.03}]},
        {"type": "connection", "event": "disconnect"},
    ],
)
def test_other_kinds_of_atlas_result_are_passed_over(fields):
    assert atlas.decode(json.dumps(RESULT | fields).encode()) == []


def test_fping_without_times_is_asked_for_them():
    assert fping.from_line("z is alive (8.0 ms)", "a").delay_ms == 4
    with pytest.raises(InputError, match="with -e"):
        fping.from_line("z is alive", "a")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("z : xmt/rcv/%loss = 5/4/20%, min/avg/max = 1.0/3.0/9.0", (1.5, 1 - 4 / 5, 5, 2)),
        (
            "z : xmt/rcv/%loss = 5/4/20%, outage(ms) = 50, min/avg/max = 1/3/9",
            (1.5, 1 - 4 / 5, 5, 2),
        ),
        ("z : xmt/rcv/%return = 3/4/133%, min/avg/max = 1/3/9", (1.5, None, 4, 2)),
        ("z     : xmt/rcv/%loss = 5/0/100%", (None, None, 5, None)),
        ("z : 2.0 - 6.0 4 4", (2, 1 - 4 / 5, 5, 1)),
        ("z : - -", (None, None, 2, None)),
        ("[1798700000.1] z : [3], 64 bytes, 8.0 ms (7.1 avg, 0% loss)", (4, None, 1, None)),
        ("z : [4], timed out (7.1 avg, 20% loss)", (None, None, 1, None)),
        ("z is unreachable", (None, None, None, None)),
        ("z : xmt/rcv/%loss = 0/0/0%", None),
        ("[09:28:14]", None),
        ("ICMP Host Unreachable from 192.0.2.1 for ICMP Echo sent to z", None),
    ],
)
def test_fping_lines(line, expected):
    found = fping.from_line(line, "a")
    assert (found and (found.delay_ms, found.loss, found.sent, found.jitter_ms)) == expected
    assert not found or (found.src, found.dst, found.probe) == ("a", "z", "z")


def test_telegraf_counts_packets_and_partial_loss_is_no_outage():
    """With a count and a deadline, `ping` exits 1 if any packet is lost."""
    driven = Driven("az:x")
    for fields in (
        "standard_deviation_ms=3,packets_received=3i,packets_transmitted=3i,result_code=0i",
        "packets_received=2i,packets_transmitted=4i,percent_packet_loss=50,result_code=1i",
    ):
        line = f"ping,host=a,url=z average_response_ms=20.4,{fields}"
        assert driven.router.observe_all(telegraf.decode_lines(line.encode()), driven.now) == []
        driven.round(...)
    link = driven.link()
    assert (link.state, link.delay_ms, link.loss) == ("up", 10.2, 0.5)
    assert (0.02 < link.loss_estimate < 2 / 7, link.jitter_ms) == (True, pytest.approx(0.75))


def test_atlas_gives_a_spread_from_its_least_and_greatest_round_trips():
    figures = {"avg": 30, "min": 26, "max": 34, "sent": 4, "rcvd": 4}
    assert atlas.from_result(RESULT | figures).jitter_ms == 2
