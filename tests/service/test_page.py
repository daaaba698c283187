"""The status page in Chromium, in front of a real daemon."""

import json
import re
import signal
import threading
from itertools import combinations

import pytest
from playwright.sync_api import expect, sync_playwright

from lab.daemon import Daemon, fetch, mesh_file
from lab.processes import ROOT, eventually, program
from router import load_network

pytestmark = [pytest.mark.slow, pytest.mark.needs("chromium", "mosquitto")]

HOSTILE = "<script>window.hacked=1</script><img src=x onerror=window.hacked=1>"
DESK, PHONE = {"width": 1280, "height": 900}, {"width": 360, "height": 640}
DEAD = {"delay_ms": None}
CONTRAST = """pills => pills.map((pill) => {
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  const [dark, light] = ["color", "backgroundColor"].map((name) => {
    pen.fillStyle = getComputedStyle(pill)[name];
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((v) => ((v / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }).sort();
  return light / dark;
})"""  # noqa: E501
INK = """labels => labels.map((label) => {
  const { x, y, width, height } = label.getBBox();
  const along = Array.from({ length: width / 3 }, (_, k) => new DOMPoint(x + 3 * k, y + height / 2));
  return along.map((point) => point.matrixTransform(label.getCTM())).map(({ x, y }) => [x, y]);
})"""  # noqa: E501


class Probes:
    """Reports every direction of every link each round, at 10 ms unless `say` has more to say."""

    def __init__(self, client, network_file):
        self.client, self.network, self.say = client, load_network(network_file), {}
        self.stopped, self.thread = threading.Event(), threading.Thread(target=self.report)

    def report(self):
        while not self.stopped.wait(self.network.interval):
            usual = {"delay_ms": 10, "sent": 20}
            self.client.send(
                [
                    {
                        "src": key.src,
                        "dst": key.dst,
                        "link": key.id,
                        **usual,
                        **self.say.get(key, {}),
                    }
                    for key, _ in self.network.directions()
                ]
            )

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.stopped.set()
        self.thread.join()


@pytest.fixture
def visit(broker, client, keep):
    """Starts a daemon and its probes, and opens its page. No page may err, or ask elsewhere."""
    browser = keep(sync_playwright()).chromium.launch(executable_path=program("chromium"))
    page, faults = browser.new_page(viewport=DESK), []
    expect.set_options(timeout=30_000)

    def visit(network_file, say=()):
        daemon = keep(Daemon(network_file, broker.url)).start().ready()
        probes, home = Probes(client, network_file), f"http://{daemon.listen}/"
        probes.say.update(say)
        page.on("request", lambda request: request.url.startswith(home) or faults.append(request))
        page.on("pageerror", lambda error: faults.append(error))
        keep(probes)
        page.goto(home)
        expect(page.locator("#verdict")).to_have_text("Healthy")
        return page, daemon, probes

    yield visit
    assert (page.evaluate("window.hacked"), faults) == (None, [])
    browser.close()


@pytest.fixture
def two_sites(tmp_path):
    path = tmp_path / "two-sites.yaml"
    path.write_text("interval: 0.1\n" + (ROOT / "topologies/two-sites.yaml").read_text())
    return path


def test_two_sites_show_what_is_wrong_and_what_happened(visit, two_sites, client):
    mpls, broadband, lte = (("branch", "office", each) for each in ("mpls", "broadband", "lte"))
    slow = {
        ("branch", "relay", None): 500,
        broadband: 30,
        lte: 900,
        ("office", "branch", "mpls"): 77,
    }
    page, daemon, probes = visit(two_sites, {key: {"delay_ms": ms} for key, ms in slow.items()})
    spans = "async (all) => all.map((await import('./words.js')).span)"
    assert page.evaluate(spans, [-1, 42, 5399.6, 86_400]) == ["0 s", "42 s", "1 h 30 min", "1 d"]
    why, ailing, timeline = map(page.locator, ("#why", "#ailing-links tr", "#reroutes"))
    expect(page.locator("#map .caption.primary")).to_have_text("mpls 10 ms")
    expect(why.locator("[data-key=Backup]")).to_contain_text("branch → office [broadband]")

    probes.say[mpls] = DEAD
    expect(ailing).to_have_text(re.compile(r"^branch → office \[mpls\]downfor \d+ s, since .*\d$"))
    expect(page.locator("#map .head.down")).to_have_count(1)
    for each in (lte, ("branch", "relay", None)):
        probes.say[each] = DEAD
    probes.say[broadband] = {"delay_ms": 30, "loss": 0.6}
    expect(page.locator("#verdict")).to_have_text("3 links down, 1 link lossy")
    expect(ailing.last).to_contain_text(re.compile(r"\[broadband\]lossy[\d.]+% loss"))
    expect(why).to_contain_text(re.compile(r"charged .* for [\d.]+% loss.*30 ms.*Backup: none"))

    probes.say[broadband] = DEAD
    expect(page.locator("#verdict")).to_contain_text("3 flows without a route")
    del probes.say[mpls]
    expect(timeline.locator("> li").first).to_contain_text(re.compile("came back.*3 flows got a"))
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert min(page.locator(".pill").evaluate_all(CONTRAST)) >= 4.5

    timeline.locator("button", has_text="3 flows lost the route").click()
    expect(page.locator("#then")).to_contain_text(re.compile(r"voice at .*No route.*went down"))
    page.go_back()
    expect(page.locator("#then")).to_be_hidden()
    first = json.loads(fetch(daemon.port, "/api/history?flow=voice")[1])["events"][0]
    page.goto(f"{page.url.partition('#')[0]}#flow=voice&at={first['time']}")
    expect(page.locator("#then")).to_contain_text(re.compile(r"office \[mpls\].*first measure"))
    expect(page.locator("#map-title")).to_contain_text("Network at")
    page.fill("#moment", "2020-01-01T03:12")
    expect(page.locator("#then")).to_contain_text(re.compile(r"2020, 03:12:00.*no route for it"))
    page.get_by_text("Back to now").click()
    page.locator("#strip rect.first").click(force=True)
    expect(page.locator("#then")).to_contain_text("voice at")

    assert client.ask(action="drain", node="relay", expires_in=86_400)["ok"]
    expect(page.locator("#orders")).to_contain_text(re.compile(r"more, until \w+,? \d+ \w+"))
    daemon.reload("links: 7")
    expect(page.locator("#trouble")).to_contain_text("Reload refused: the old network runs on")


def test_on_a_phone_nothing_stale_looks_live(visit, two_sites, broker, keep):
    page, daemon, probes = visit(two_sites)
    page.set_viewport_size(PHONE)
    standby = keep(Daemon(two_sites, broker.url, name="second")).start().ready()
    expect(page.locator("#tiles [data-key=Standbys] strong")).to_have_text("1")
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert (standby.metric("router_active"), standby.metric("router_flows")) == (0, 0)
    standby.stop()

    page.locator("#regret-chart").scroll_into_view_if_needed()
    daemon.process.send_signal(signal.SIGSTOP)
    expect(page.locator("#verdict")).to_have_text("The router is not answering", timeout=3000)
    expect(page.locator("#verdict")).to_be_in_viewport(ratio=1)
    daemon.process.send_signal(signal.SIGCONT)
    expect(page.locator("#tiles")).to_contain_text("all are reporting")

    probes.stopped.set()
    expect(page.locator("#verdict")).to_contain_text("Blind")
    expect(page.locator("#tiles")).not_to_contain_text(re.compile("reporting|live path"))
    expect(page.locator("#flow-list")).not_to_contain_text(" ms")
    expect(page.locator("#why")).to_contain_text("the last known")

    def chart_ends_in_a_gap():  # A chart gains a point only when a round closes.
        chart = json.loads(fetch(daemon.port, "/api/flow?name=voice")[1])["history"]["delay_ms"]
        return 10 in chart and chart[-1] is None

    eventually(chart_ends_in_a_gap)

    assert daemon.stop(signal.SIGTERM) == 0
    expect(page.locator("#verdict")).to_have_text("The router is not answering")
    assert "Traceback" not in daemon.log


def test_a_tab_in_the_background_keeps_a_true_title(visit, two_sites):
    page, daemon, probes = visit(two_sites)
    page.evaluate("Object.defineProperty(document, 'hidden', {value: true})")
    probes.say["branch", "office", "lte"] = DEAD
    expect(page).to_have_title(re.compile("^1 link down"))
    daemon.stop()
    expect(page).to_have_title(re.compile("^The router is not answering"))


def test_an_old_incident_stays_in_the_list_when_it_is_opened(visit, two_sites, client):
    page, daemon, _ = visit(two_sites)
    [first] = json.loads(fetch(daemon.port, "/api/history?flow=voice")[1])["events"]
    for action in ("drain", "undrain") * 16:
        assert client.ask(action=action, node="relay")["ok"]
    old = page.locator("#reroutes button", has_text="the first measurements came")
    expect(page.locator("[data-more=incidents]")).to_be_visible()
    expect(old).to_have_count(0)
    page.evaluate(f"location.hash = 'at={first['time']}'")
    old.click()
    expect(page.locator("#reroutes .moves .entry")).to_have_count(3)
    page.get_by_text("Back to now").click()
    expect(old).to_have_count(0)


def test_the_axis_of_a_steady_delay_has_labels_that_differ(visit, two_sites):
    page, _, _ = visit(two_sites)
    labels = page.evaluate("""async () => {
      const values = [100.01, 100.04];
      (await import("./chart.js")).drawChart("delay", [0, 1], [{ tone: "", label: "x", values }]);
      return [...document.querySelectorAll("#delay-chart text")].map((each) => each.textContent);
    }""")
    assert len(set(labels)) == len(labels) > 3


def test_a_mesh_of_40_is_legible_and_all_of_it_is_within_reach(visit, tmp_path, client):
    names = ["חיפה", "אילת", "Łódź", "São Paulo", HOSTILE, *(f"site-number-{k}" for k in range(35))]
    links = [{"src": a, "dst": b} for a, b in combinations(names, 2)]
    (file := tmp_path / "mesh.json").write_text(
        json.dumps({"interval": 0.5, "links": links, "flows": "all"})
    )
    page, _, probes = visit(file.rename(file.with_suffix(".yaml")))
    for size in (PHONE, DESK):
        page.set_viewport_size(size)
        page.reload()
        expect(page.locator("#map .name")).to_have_count(40)
        for one, other in combinations(page.locator("#map text").evaluate_all(INK), 2):
            assert min(abs(complex(*a) - complex(*b)) for a in one for b in other) > 9

    flows, search = page.locator("#flow-list button"), page.locator("#search")
    search.fill("lodz-sao paulo ")
    expect(flows).to_have_text([re.compile("^Łódź-São Paulo")])
    search.fill("nothing of the kind")
    expect(page.locator("#why")).to_have_text("No flow is selected.")
    expect(page.locator("#delay-chart path")).to_have_count(0)
    search.fill("Łódź-<script>")
    flows.filter(has_text=f"Łódź-{HOSTILE}").first.click()
    expect(page.locator("#why-title")).to_contain_text(HOSTILE)
    page.evaluate("location.hash = 'flow=nosuch'")
    expect(page.locator("#why")).to_contain_text("unknown flow 'nosuch'")
    page.go_back()
    expect(page.locator("#why-title")).to_contain_text(HOSTILE)

    search.fill("")
    expect(flows).to_have_count(100)
    source, target = (each.bounding_box()["x"] for each in flows.first.locator("small bdi").all())
    assert source < target, "the arrow between them points right"
    page.locator("#why p").first.select_text()
    selected = page.evaluate("getSelection().toString()")
    focused = flows.nth(5).get_attribute("data-key")
    flows.nth(5).evaluate("button => button.focus()")
    probes.say |= {(names[-1], name, None): DEAD for name in names[:-1]}
    expect(page.locator("#verdict")).to_contain_text("39 flows without a route")
    expect(flows.first).to_contain_text("no route")
    assert page.evaluate("getSelection().toString()") == selected != ""
    page.keyboard.press("Enter")
    expect(page.locator("#why-title")).to_contain_text(focused)

    for name in names[5:17]:
        assert client.ask(action="drain", node=name)["ok"]
    page.locator("#reroutes button", has_text=f"39 links at {names[-1]} went down").click()
    for entries, name, total in (
        ("#orders .notice", "orders", 12),
        ("#ailing-links tr", "links", 39),
        ("#reroutes .moves .entry", "moves", 39),
    ):
        more = page.locator(f"[data-more={name}]")
        expect(more).to_have_text(f"Show more, of {total}")
        while (shown := page.locator(entries).count()) < total:
            more.click()
            expect(page.locator(entries)).not_to_have_count(shown)
        expect(more).to_have_count(0)


def test_of_a_larger_network_the_flow_and_the_trouble_are_drawn(visit, tmp_path):
    mesh_file(tmp_path / "mesh.yaml", 60, interval=0.5)
    page, _, probes = visit(tmp_path / "mesh.yaml")
    probes.say["n50", "n51", None] = DEAD
    expect(page.locator("#map .caption.down")).to_have_text("down")
    drawn = eventually(lambda: set(page.locator("#map .name").all_text_contents()))
    assert {"n0", "n1", "n50", "n51"} <= drawn
    assert len(drawn) <= 5
    expect(page.locator("#tiles")).to_contain_text("3,540 / 3,540")
