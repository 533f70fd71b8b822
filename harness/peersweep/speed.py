"""Is this bandwidth normal? Each link is held against its siblings, and against what it could carry."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from statistics import median

from peersweep.judge import Floor
from peersweep.model import Gpu, Link, Outcome, Pair, StackName
from peersweep.text import figure

# A healthy link carries 70 to 90% of its maximum, and siblings differ by a few percent. These leave so much
# room that noise cannot reach them, while a link at a tenth of its speed is under both.
OF_SIBLINGS = 1 / 2
OF_MAXIMUM = 1 / 4
SWITCHED = ("PIX", "PXB")  # through a host bridge or beyond, the processor sets the pace and not the link


def floors(
    measured: Iterable[Outcome], gpus: list[Gpu], links: list[Link], shared: Callable[[Pair], bool]
) -> dict[tuple[StackName, Pair, str], Floor]:
    """The floor for each pair and method. A GPU's copies to itself are held against its model's."""
    link_of = {link.pair: link for link in links}
    kinds: dict[Pair, Hashable] = {link.pair: (link.level, link.nvlinks) for link in links}
    kinds |= {(gpu.index, gpu.index): gpu.name for gpu in gpus if not gpu.mig}
    siblings: defaultdict[tuple[StackName, Hashable, str], dict[Pair, float]] = defaultdict(dict)
    for outcome in measured:
        pair = outcome.devices[0], outcome.devices[-1]
        for via, gbps in outcome.gbps.items() if pair in kinds else ():
            siblings[outcome.stack, kinds[pair], via][pair] = gbps

    found = {}
    for (stack, _, via), speeds in siblings.items():
        usual = median(speeds.values())
        for pair in speeds:
            floor = usual * OF_SIBLINGS, f"against a median of {figure(usual)} for its like"
            link = link_of.get(pair)
            if via == "copy" and link and link.max_gbps and (link.nvlinks or link.level in SWITCHED):
                floor = max(
                    floor, (link.max_gbps * OF_MAXIMUM, f"on a link that can carry {figure(link.max_gbps)}")
                )
            found[stack, pair, via] = Floor(*floor, shared=shared(pair))
    return found
