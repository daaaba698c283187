"""Giving each of a node's links the label that stands for it in the paths of packets."""

from collections.abc import Collection, Mapping
from itertools import chain

from router.protocol.frames import LONG_LABELS, MOST_LINKS_ON_SHORT_LABELS, SHORT_LABELS, is_label


class Labels:
    """A label has one owner, because the table is kept by label.

    Other nodes may go on using the label of a link that is gone, so it stays with that link until
    no other is free. Then the one that has been idle for longest goes first.
    """

    def __init__(self, saved: Mapping[int, int]) -> None:
        """`saved` is what `by_vni` gave."""
        self._owners = {label: vni for vni, label in saved.items() if is_label(label)}
        """The VNI of each label, least recently used first."""

    def by_vni(self) -> dict[int, int]:
        return {vni: label for label, vni in self._owners.items()}

    def assign(self, vnis: Collection[int], in_kernel: Mapping[int, int]) -> dict[int, int]:
        """Labels by VNI. Those that the kernel's devices have are in use, and so come first."""
        for vni, label in sorted(in_kernel.items(), key=lambda pair: (pair[0] in vnis, pair)):
            if is_label(label):
                self._give(label, vni)
        given = {vni: label for vni, label in self.by_vni().items() if vni in vnis}
        for vni, label in given.items():
            self._give(label, vni)
        for vni in vnis:
            if vni not in given:
                given[vni] = self._spare(vni, given, is_hub=len(vnis) > MOST_LINKS_ON_SHORT_LABELS)
                self._give(given[vni], vni)
        self._owners = {label: vni for vni, label in self.by_vni().items()}
        return given

    def _give(self, label: int, vni: int) -> None:
        self._owners.pop(label, None)
        self._owners[label] = vni

    def _spare(self, vni: int, given: Mapping[int, int], *, is_hub: bool) -> int:
        """The limit on a path's hops counts on short labels at every node but a large hub."""
        spaces = [SHORT_LABELS, LONG_LABELS] if is_hub else [SHORT_LABELS]
        for space in spaces:
            # From a place of its own, so that a link gets the same label after state is lost.
            first = vni % len(space)
            for label in chain(space[first:], space[:first]):
                if label not in self._owners:
                    return label
        return next(
            label
            for label, owner in self._owners.items()
            if given.get(owner) != label and (is_hub or label in SHORT_LABELS)
        )
