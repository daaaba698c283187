"""A router that takes up another's routes, and has heard little for itself."""

from lab.synthetic.networks import Driven

LINKS = "ab bz az:x az:y"


def follow(standby, active):
    return list(standby.router.adopt_routes([active.route], standby.now))


def test_a_guessed_delay_holds_a_route_but_draws_no_flow():
    active, standby = Driven(LINKS), Driven(LINKS)
    active.round(10, 10, 100, None, times=5)
    assert (active.via, active.route.backup.links, follow(standby, active)) == ("abz", ["x"], [])
    standby.round(10, 10, ..., ..., times=20)
    assert (standby.via, standby.reroutes) == ("abz", 0)
    standby.round(10, 10, 5, ..., times=5)
    assert standby.via == "x"


def slowly_probed(driven, x_ms, times):
    for _ in range(times):
        driven.round(30, 30, x_ms, 40)
        driven.round(30, 30, ..., 40, times=9)


def test_a_link_that_died_while_it_was_stopped_draws_no_flow():
    active = Driven(LINKS)
    slowly_probed(active, 10, times=4)
    standby = active.successor()
    slowly_probed(active, None, times=1)
    follow(standby, active)
    standby.round(30, 30, ..., 40, times=20)
    assert (active.via, standby.via, standby.published) == ("y", "y", [])


def test_a_link_that_came_back_while_it_was_stopped_is_kept_until_it_fails_again():
    active = Driven(LINKS)
    slowly_probed(active, 10, times=4)
    slowly_probed(active, None, times=1)
    standby = active.successor()
    slowly_probed(active, 10, times=40)
    assert (active.via, follow(standby, active)) == ("x", [])
    standby.round(30, 30, ..., 40, times=9)
    assert standby.via == "x"
    standby.round(30, 30, None, 40)
    assert [route.links for route in follow(standby, active)] == [["y"]]
