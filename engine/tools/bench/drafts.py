"""Makes a speculating engine verify a fixed number of drafts, so that such steps can be timed."""

import random

from ...engine import Engine
from ...scheduler.sequence import Sequence
from ...speculation.drafter import Offer
from ...speculation.guesser import Guess, Guesser
from ...speculation.host import HostDrafter
from ...speculation.planner import Planner
from ...speculation.speculator import Speculator


class _RandomGuesser(Guesser):
    """Random text has no n-grams to find. Varied ids make a mixture read as many experts."""

    def __init__(self, vocab_size: int) -> None:
        super().__init__(None, None)
        self._ids = range(vocab_size)

    def guess(self, sequence: Sequence, count: int) -> Guess:
        return Guess(random.choices(self._ids, k=count), [1.0] * count)


class FixedPlanner(Planner):
    """Gives each row `drafts`, whatever their chances."""

    def __init__(self, most_rows: int) -> None:
        self.most_rows, self.drafts, self._adaptive = most_rows, 0, False

    def could_gain(self, rows: int) -> bool:
        return self.drafts > 0

    def plan(self, offers: list[Offer], rows: int, room: int, context: int = 0) -> list[int]:
        counts, room = [], min(room, self.most_rows - rows)
        for offer in offers:
            counts.append(min(self.drafts, len(offer.chances), room))
            room -= counts[-1]
        return counts


def fix_drafts(engine: Engine) -> FixedPlanner:
    """Replaces an idle engine's planner. A draft model or a head still makes the drafts."""
    core = engine.client.core
    assert core is not None
    assert core.speculator is not None
    layout, drafter = engine.layout, core.speculator.drafters[-1]
    if isinstance(drafter, HostDrafter):
        drafter = HostDrafter(core.runner, _RandomGuesser(layout.arch.vocab_size))
    drafter.stops_early = False
    limits, on_cpu = layout.limits, layout.numerics.platform == "cpu"
    planner = FixedPlanner(min(limits.row_buckets[-1], limits.max_num_batched_tokens))
    core.speculator = Speculator(core.scheduler, [drafter], planner, shares_cores=on_cpu)
    return planner
