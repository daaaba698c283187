import pytest

from lab.synthetic.networks import Driven
from router.engine.handover import Journal
from router.errors import InputError
from router.network.model import LEARNER_NAMES
from router.protocol.control import Command

LINKS, DELAYS = "ab bz az:x az:y", (5, 5, 30, 40)


def running(learner="auto", **options):
    driven = Driven(LINKS, learner, directed=False, **options)
    driven.round(*DELAYS, times=5)
    return driven


def in_force(driven):
    return driven.router.snapshot().prices.restrictions.in_force


def order(driven, action, **fields):
    return driven.router.command(Command(action, **fields), driven.now)


@pytest.mark.parametrize("learner", LEARNER_NAMES)
@pytest.mark.parametrize("target", [{"node": "b"}, {"src": "z", "dst": "b"}])
def test_a_drain_acts_at_once_and_expires(learner, target):
    driven = running(learner)
    [route] = order(driven, "drain", expires_in=10, **target)
    assert route.reason == "drained"
    driven.round(*DELAYS, times=9)
    assert driven.weight(None) == 0
    driven.round(*DELAYS, times=60)
    assert driven.weight(None) > 0.9


def test_the_latest_of_overlapping_link_drains_decides():
    driven = running(max_hops=1)
    assert order(driven, "drain", src="z", dst="a")[0].state == "no_route"
    assert order(driven, "undrain", link="y")[0].links == ["y"]
    order(driven, "undrain", src="a", dst="z")
    assert (in_force(driven), driven.route.backup.links) == ([], ["x"])


def test_a_drain_between_two_nodes_covers_links_that_a_reload_adds():
    old = Driven("ab bz az")
    order(old, "drain", src="a", dst="z")
    new = old.successor(LINKS)
    new.round(50, 50, 1, 1)
    assert new.via == "abz"


@pytest.mark.parametrize("learner", LEARNER_NAMES)
def test_unpinning_just_after_a_restart_gives_a_route(learner):
    old = running(learner)
    order(old, "pin", flow="f", path=["a", "z"], links=["y"])
    new = old.successor()
    assert [route.state for route in order(new, "unpin", flow="f")] == ["ok"]


def test_a_direction_that_the_journal_says_is_down_stays_down_until_it_is_overdue():
    old, new = (Driven("za:x za:y", directed=False) for _ in range(2))
    old.round(10, 30, times=5)
    saved = old.router.save()
    old.router.observe("a", "z", None, link="x")
    new.router.restore(saved, 5, Journal(old.router.react(), outages=old.router.outages()))
    new.now = old.now
    new.round(10, 30, times=20)
    assert new.via == "y"


def test_a_link_known_only_from_the_journal_can_report_and_then_be_saved():
    old, new = Driven(), Driven()
    old.round(None, 30)
    new.router.restore(None, 1, Journal(outages=old.router.outages()))
    new.now = old.now
    new.round(None, 30)
    new.router.apply(new.network)
    new.round(10, 30, times=3)
    assert new.successor().via == "x"


def test_a_drained_node_keeps_its_own_flows():
    driven = running()
    assert order(driven, "drain", node="a") == []


@pytest.mark.parametrize("learner", LEARNER_NAMES)
def test_a_pin_holds_but_never_over_a_dead_link(learner):
    driven = running(learner)
    [route] = order(driven, "pin", flow="f", path=["a", "z"], links=["y"])
    assert (route.reason, [part.links for part in route.paths]) == ("pinned", [["y"]])
    driven.round(*DELAYS, times=20)
    assert driven.weight("y") == 1
    driven.round(5, 5, 30, None)
    assert driven.weight("y") == 0
    driven.round(*DELAYS)
    assert driven.via == "y"
    assert order(driven, "unpin", flow="f")[0].reason == "unpinned"


def test_a_pin_with_no_path_keeps_the_present_one():
    driven = running()
    assert order(driven, "pin", flow="f") == []
    driven.round(90, 90, 30, 40, times=20)
    assert driven.via == "abz"
    assert driven.router.explain("f", driven.now).staying == ["it is pinned"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (Command("drain", node="bb"), "did you mean 'b'"),
        (Command("drain"), "takes a node"),
        (Command("drain", link="w"), "no such link"),
        (Command("drain", node="b", expires_in=-1), "expires_in"),
        (Command("pin", flow="g"), "unknown flow"),
        (Command("pin", flow="f", path=["a", "z"]), "parallel links x, y"),
        (Command("pin", flow="f", path=["a", "b"]), "must lead from a to z"),
        (Command("pin", flow="f", path=["a", "b", "z"]), "more than 1 hops"),
    ],
)
def test_a_senseless_command_is_refused(command, message):
    with pytest.raises(InputError, match=message):
        running(max_hops=1).router.command(command, 0)


def test_orders_merge_to_the_latest_in_any_order_and_by_any_clock():
    ahead, behind = running(), running()
    ahead.router.drain("b", now=1000)
    [drain] = ahead.router.orders
    behind.router.adopt_orders([drain], 5)
    behind.router.undrain("b", now=6)
    assert ahead.router.adopt_orders(behind.router.orders, 1001) is not None
    assert ahead.router.adopt_orders([drain], 1002) is None
    assert in_force(ahead) == []


def test_explain_names_the_cause_and_what_blocks_a_move():
    driven = running(reroute_price=5)
    driven.round(5, None, 30, 40)
    driven.round(5, None, 30, 29, times=4)
    story = driven.router.explain("f", driven.now + 2)
    assert (story.came_from, story.cause) == (list("abz"), "a link that it used went down: b → z")
    assert [(hop.link, hop.age_seconds) for hop in story.runner_up.hops] == [("y", 2)]
    assert "% of what a reroute costs" in story.staying[0]
    assert story.staying[1] == "a → b → z would be best, but b → z is down"


@pytest.mark.parametrize("learner", LEARNER_NAMES)
def test_a_changed_network_keeps_what_still_applies(learner):
    old = running(learner)
    old.round(6, 6, 30, 40, times=20)
    order(old, "drain", link="x")
    same = old.successor("cz az:y az:x bz ab", directed=False)
    assert same.published == []
    assert (same.route.revision, same.via, same.regret) == (old.route.revision, old.via, old.regret)

    cut = old.successor("ab az:x az:y", directed=False)
    [route] = cut.published
    assert (route.links, route.reason) == (["y"], "reloaded")
    assert route.revision == old.route.revision + 1
    cut.round(6, 30, 40, times=3)
    assert cut.via == "y"
