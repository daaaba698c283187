from random import Random

import pytest

from router.agent.core.labels import Labels
from router.protocol.frames import MOST_LINKS_ON_SHORT_LABELS, SHORT_LABELS, is_label


@pytest.mark.parametrize("size", [5, 200, 240, 600])
def test_links_that_come_and_go_never_share_a_label_and_those_that_stay_keep_theirs(size):
    rng, labels, given = Random(size), Labels({}), {}
    vnis = set(rng.sample(range(2 * size), size))
    for _ in range(60):
        before, in_kernel = given, rng.choice([given, {}])
        if rng.random() < 0.3:
            labels = Labels(rng.choice([labels.by_vni(), {}] if in_kernel else [labels.by_vni()]))
        given = labels.assign(vnis, in_kernel)
        assert given.keys() == vnis and len(set(given.values())) == size
        assert all(map(is_label, given.values()))
        assert all(given[vni] == before[vni] for vni in vnis & before.keys())
        if size <= MOST_LINKS_ON_SHORT_LABELS:
            assert set(given.values()) <= set(SHORT_LABELS)
        count = rng.choice([1, size // 5])
        arrivals = rng.sample(sorted(set(range(2 * size)) - vnis), count)
        vnis = vnis.difference(rng.sample(sorted(vnis), count)).union(arrivals)


def test_a_link_that_returns_has_its_label_again_and_the_longest_idle_is_reused_first():
    labels = Labels({})
    first = labels.assign(range(200), {})
    labels.assign(range(1, 200), {})
    labels.assign(range(2, 239), {})
    labels.assign(range(2, 200), {})
    assert labels.assign([*range(2, 200), 1000], {})[1000] == first[0]
    assert labels.assign(range(1, 200), {})[1] == first[1]


def test_a_clash_that_an_earlier_release_left_is_cured():
    clashing = {10: 1, 20: 1, 30: 2}
    given = Labels(clashing).assign(clashing.keys(), clashing)
    assert len(set(given.values())) == 3 and given[30] == 2 and 1 in given.values()
