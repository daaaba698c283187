from lab.synthetic.networks import Driven
from router import build_network
from router.protocol.names import LinkKey

X, Y = (LinkKey("a", "z", name) for name in "xy")


def shop(uplinks):
    links = [{"src": "a", "dst": "z", "id": name} for name in "xy"]
    flows = [{"name": "f", "src": "a", "dst": "z"}]
    return Driven(
        build_network({"nodes": {"a": {"uplinks": uplinks}}, "links": links, "flows": flows})
    )


def reported(uplinks):
    driven = shop(uplinks)
    driven.round(20, 10)
    driven.router.observe_uplinks("a", {"eth0": [X], "wwan0": [Y]})
    driven.router.apply_uplinks()
    driven.round(20, 10, times=5)
    return driven


def test_a_link_takes_the_settings_of_the_uplink_that_its_agent_reports():
    assert reported({"eth0": {}, "wwan0": {}}).via == "y"
    assert reported({"eth0": {}, "wwan0": {"last_resort": True}}).via == "x"
    assert reported({"eth0": {}, "wwan0": {"extra_ms": 50}}).via == "x"


def test_a_report_overrules_the_guess_that_all_links_take_the_only_uplink_listed():
    driven = reported({"wwan0": {"last_resort": True}})
    assert (driven.via, driven.route.last_resort) == ("x", False)


def test_an_uplink_that_is_named_for_its_link_holds_whatever_the_interface_is_called():
    assert reported({"x": {}, "y": {"last_resort": True}}).via == "x"


def test_a_last_resort_stays_one_through_a_restart_a_reload_and_a_spell_with_no_route():
    driven = reported({"eth0": {}, "wwan0": {"last_resort": True}}).successor()
    assert not driven.published
    driven.router.observe_uplinks("a", {"eth0": [X]})
    assert driven.router.apply_uplinks() is None
    assert not driven.router.apply(driven.network)
    driven.round(20, 10, times=5)
    assert driven.via == "x"
