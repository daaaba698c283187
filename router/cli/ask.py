"""`router status` and `router explain`. They use HTTP, so they work when the broker does not."""

import json
from argparse import Namespace
from collections import Counter
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlencode

from router.cli import CommandError
from router.cli.display import figure, print_table
from router.errors import InputError
from router.network.document import UNPRINTABLE
from router.protocol.names import LinkKey, path_text

LINK_HEADINGS = (
    "link",
    "state",
    "delay ms",
    "jitter ms",
    "loss %",
    "outages/h",
    "cost ms",
    "age s",
)


def status(options: Namespace) -> None:
    summary = _get(options, "status")
    flows, links = (_get(options, kind, limit=options.limit) for kind in ("flows", "links"))
    if options.json:
        print(json.dumps({"status": summary, "flows": flows["flows"], "links": links["links"]}))
        return
    troubles = {
        "no broker": not summary["connected"],
        "blind, so routes are held": summary["blind"],
        "cannot save state": not summary["saving"],
    }
    health = "; ".join(trouble for trouble, present in troubles.items() if present) or "online"
    print(f"{summary['instance']}: {health}")
    for kind in ("flows", "links", "rejected"):
        if counts := [f"{count:,} {state}" for state, count in summary[kind].items() if count]:
            print(f"{kind}: {', '.join(counts)}")
    if agents := summary["agents"]:
        counts = [
            f"{n:,} {state}" for state, n in Counter(each["state"] for each in agents).items()
        ]
        print(f"agents: {', '.join(counts)}")
    for each in agents[: options.limit]:
        for note in filter(
            None, [each["detail"] and f"{each['state']}: {each['detail']}", *each["problems"]]
        ):
            print(f"agent {each['node']}: {UNPRINTABLE.sub(' ', note)}")
    for each in summary["orders"]:
        left = f", for {each['until'] - summary['time']:.0f} s more" if each["until"] else ""
        print(f"in force: {each['order']}{left}")
    for problem, count in summary["unknown"].items():
        print(f"{problem} ({count:,} measurements)")
    print()
    rows = (
        [f["flow"], _state(f), figure(f["delay_ms"]), path_text(f["path"], f["links"]), f["reason"]]
        for f in flows["flows"]
    )
    print_table(("flow", "state", "delay ms", "path", "reason"), rows, range(2, 3))
    print()
    _print_links(links["links"])
    if max(flows["total"], links["total"]) > options.limit:
        print(f"\nAt most {options.limit} of each are listed, the worst first; see --limit.")


def explain(options: Namespace) -> None:
    story = _get(options, "flow", name=options.flow)["explanation"]
    if options.json:
        print(json.dumps(story))
        return
    route, traits = story["route"], [story["learner"], story["mode"]]
    traits += [f"class {story['traffic_class']}"] * (story["traffic_class"] != "default")
    print(f"{route['flow']}: {_state(route)} ({', '.join(traits)})")
    before = story["last_change"] and story["last_change"]["before"]
    origin = f" from {path_text(before['path'], before['links'])}" if before else ""
    print(f"Last change{origin}: {story['cause']}.")
    for note in story["staying"]:
        print(f"Now: {note}.")
    bound = story["regret_bound_ms"]
    against = "no bound" if bound is None else f"bound {figure(bound)} ms"
    print(f"Regret {figure(story['regret_ms'])} ms ({against}).")
    for title, report in (("Path", story["chosen"]), ("Runner-up", story["runner_up"])):
        if report:
            ids = [hop["link"] for hop in report["hops"]]
            print(
                f"\n{title}: {path_text(report['path'], ids)}, {figure(report['forecast_ms'])} ms"
            )
            _print_links(report["hops"])


def _state(route: dict[str, Any]) -> str:
    flags = [flag.replace("_", " ") for flag in ("unconfirmed", "last_resort") if route[flag]]
    return ", ".join([route["state"], *flags])


def _print_links(reports: list[dict[str, Any]]) -> None:
    rows = (
        [
            str(LinkKey(each["src"], each["dst"], each["link"])),
            each["state"] + ", last resort" * each["last_resort"],
            *map(figure, (each["delay_ms"], each["jitter_ms"])),
            figure(each["loss_estimate"] and 100 * each["loss_estimate"]),
            *map(figure, (each["outages_per_hour"], each["forecast_ms"], each["age_seconds"])),
        ]
        for each in reports
    )
    print_table(LINK_HEADINGS, rows, range(2, len(LINK_HEADINGS)))


def _get(options: Namespace, view: str, **query: object) -> Any:
    host, port = options.listen
    connection = HTTPConnection(host, port, timeout=15)
    try:
        connection.request("GET", f"/api/{view}?{urlencode(query)}")
        response = connection.getresponse()
        body = json.load(response)
    except (OSError, HTTPException, ValueError) as error:
        raise CommandError(f"no router answers at {host}:{port} ({error}); see --listen") from None
    finally:
        connection.close()
    if response.status != HTTPStatus.OK:
        is_ours = response.status == HTTPStatus.BAD_REQUEST
        raise (InputError if is_ours else CommandError)(body["error"])
    return body
