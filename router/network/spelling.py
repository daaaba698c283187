"""Names that differ only in letter case or Unicode form, which people take for the same name."""

from collections import Counter
from collections.abc import Collection, Iterable
from unicodedata import normalize

from router.protocol.names import LinkKey


def folded(name: str) -> str:
    return normalize("NFKC", name).casefold()


def first_spellings(
    ends: Collection[tuple[str, str]], declared: Iterable[str] = ()
) -> dict[str, str]:
    """For each name at the end of a link, the way in which that node was first written.

    Two spellings are two nodes only if a link joins them, or if both are `declared`.
    """
    fold = {name: folded(name) for name in dict.fromkeys(name for pair in ends for name in pair)}
    apart = {fold[src] for src, dst in ends if src != dst and fold[src] == fold[dst]}
    apart.update(name for name, count in Counter(map(folded, declared)).items() if count > 1)
    first: dict[str, str] = {}
    return {
        name: name if key in apart else first.setdefault(key, name) for name, key in fold.items()
    }


def spelt_alike(links: Collection[LinkKey]) -> list[LinkKey]:
    """The rows of a table, with one spelling for each node and each id."""
    nodes, ids = first_spellings([link[:2] for link in links]), dict[str, str]()
    return [
        LinkKey(nodes[src], nodes[dst], id_ and ids.setdefault(folded(id_), id_))
        for src, dst, id_ in links
    ]
