"""`router whatif` and `router drain --dry-run`."""

import json
from argparse import Namespace

import msgspec

from router.cli.ask import get, link_from
from router.cli.control import command_from
from router.cli.display import figure, print_table
from router.errors import InputError
from router.protocol.names import NamedPath, path_text
from router.protocol.whatif import Effect, Outlook, Ranking, Target, WeakPoint
from router.protocol.wording import counted, load_text

WOULD = {
    Effect.NO_ROUTE: "be left with no route",
    Effect.UNCONFIRMED: "move onto a silent link",
    Effect.LAST_RESORT: "land on a last resort",
    Effect.SLOWER: "move and slow down",
    Effect.MOVED: "move and be no slower",
}
LIGHT_MBPS = 0.25
"""Less traffic than this makes no queue to speak of."""


def whatif(options: Namespace) -> None:
    match options.nodes, options.link:
        case [src, dst], [[link]]:  # As `drain` reads it.
            targets = [Target(src=src, dst=dst, link=link)]
        case [], links:
            targets = list(map(link_from, links))
        case [node], links:
            targets = [Target(node), *map(link_from, links)]
        case [src, dst], links:
            targets = list(map(link_from, [[src, dst], *links]))
        case _:
            raise InputError(
                "whatif takes a node or a link's two ends; add more by --node or --link"
            )
    _ask(options, "fail", [*targets, *map(Target, options.node)])


def dry_run(options: Namespace) -> None:
    drain = command_from(options)
    _ask(options, "drain", [Target(drain.node, drain.src, drain.dst, drain.link)])


def _ask(options: Namespace, action: str, targets: list[Target]) -> None:
    listed = msgspec.json.encode(targets).decode()
    reply = get(options, "whatif", action=action, targets=listed, limit=options.limit)
    if options.json:
        print(json.dumps(reply))
        return
    if targets:
        what = " and ".join(map(str, msgspec.convert(reply["targets"], list[Target])))
        premise = f"If {what} failed" if action == "fail" else f"With {what} drained"
        _print_outlook(premise, msgspec.convert(reply, Outlook))
    else:
        _print_ranking(msgspec.convert(reply, Ranking))
    if not reply["shard"].endswith("/1"):
        print(f"\nThese are the flows of shard {reply['shard']}. Ask the others too, by --listen.")


def _print_outlook(premise: str, outlook: Outlook) -> None:
    if not outlook.total:
        print(f"{premise}, no route would change.")
        return
    print(f"{premise}:")
    for overload in outlook.overloads:
        name = overload.link.key if overload.link else f"the uplink {overload.uplink},"
        then = load_text(overload.after_mbps, overload.capacity_mbps)
        now = load_text(overload.before_mbps, None)
        print(f"  {name} would be overloaded, with {then}; it has {now} now")
    if outlook.untried_links:
        links = counted(outlook.untried_links, "link")
        print(f"  {links} of unknown capacity would carry more than ever before")
    may_queue = bool(outlook.overloads or outlook.untried_links) or outlook.moved_mbps >= LIGHT_MBPS
    would = WOULD | {Effect.MOVED: "move, and may slow down under the load"} if may_queue else WOULD
    for effect, count in outlook.effects.items():
        if count:
            print(f"  {counted(count, 'flow')} would {would[effect]}")
    rows = (
        [
            f"{each.flow} ({each.share:.0%} of it)" if each.share < 1 else each.flow,
            each.effect.replace("_", " ") + (", as it ends there" if each.ends_there else ""),
            *map(figure, (each.delay_before_ms, each.delay_after_ms)),
            *map(_path, (each.before, each.after)),
        ]
        for each in outlook.flows
    )
    print()
    then = "then ms, at least" if may_queue else "then ms"
    print_table(("flow", "effect", "now ms", then, "path now", "path then"), rows, range(2, 4))
    if may_queue:
        moved = load_text(outlook.moved_mbps, None)
        print(f"\nThe delays leave out any queue that the {moved} would make where it moves to.")
    if outlook.total > len(outlook.flows):
        print(f"\nThese are the worst {len(outlook.flows):,} of {outlook.total:,}; see --limit.")


def _print_ranking(ranking: Ranking) -> None:
    if not ranking.total:
        print("No flow has a route yet.")
        return
    count = f"{ranking.single_points:,}" if ranking.single_points else "None"
    print(f"{count} of the {ranking.total:,} links and relays in use would strand a flow.")
    overloads = ["links overloaded"] if any(point.overloads for point in ranking.failures) else []
    untried = ["links untried"] if any(point.untried_links for point in ranking.failures) else []
    if overloads:
        print("Some would overload other links.")
    if untried:
        print("Some would give links of unknown capacity more than they have ever carried.")
    print()
    effects = list(Effect)
    if not any(point.effects[Effect.UNCONFIRMED] for point in ranking.failures):
        effects.remove(Effect.UNCONFIRMED)
    rows = (
        [
            _name(point),
            *(f"{point.effects[effect]:,}" for effect in effects),
            *(f"{point.overloads:,}" for _ in overloads),
            *(f"{point.untried_links:,}" for _ in untried),
            figure(point.added_ms),
            point.worst_flow,
        ]
        for point in ranking.failures
    )
    headings = (
        "failure",
        *(e.replace("_", " ") for e in effects),
        *overloads,
        *untried,
        "added ms",
        "worst flow",
    )
    print_table(headings, rows, range(1, len(headings) - 1))
    print("\nThe figures count flows, other than those that start or end at a failed node.")


def _name(point: WeakPoint) -> str:
    link = point.link
    return str(Target(None, link.src, link.dst, link.id) if link else Target(point.node))


def _path(way: NamedPath | None) -> str:
    return path_text(way.path, way.links) if way else "-"
