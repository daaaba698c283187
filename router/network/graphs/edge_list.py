"""A table with a row for each link."""

from pathlib import Path

from router.network.files import read_bytes
from router.network.graphs.listing import Edge, Listing
from router.network.model import nodes_of
from router.network.pasted import without_unseen
from router.network.spelling import spelt_alike
from router.network.table import LINK_COLUMNS, TIME_HEADINGS, Table
from router.protocol.names import LinkKey

COLUMNS = {**LINK_COLUMNS, "link": (*LINK_COLUMNS["link"], "id"), "time": TIME_HEADINGS}


def read(path: Path) -> Listing:
    read_bytes(path)  # Unlike a trace, a graph has a limit on its size.
    table, links = Table(path, COLUMNS, ["src", "dst"]), []
    for line, cells in table:
        if not cells["src"] or not cells["dst"]:
            raise table.error(line, "a link needs both src and dst")
        src, dst, link = (without_unseen(cells.get(key, "")) for key in ("src", "dst", "link"))
        links.append(LinkKey(src, dst, link or None))
    commented_out = {f"#{name}" for name in nodes_of(links)}
    links = spelt_alike([link for link in links if link.src not in commented_out])
    if "time" in table.columns:  # Rows that repeat are then samples, and not parallel links.
        links = list(dict.fromkeys(links))
    listing = Listing([Edge(*link) for link in links])
    for name in nodes_of(links):
        listing.add_node(name)
    return listing
