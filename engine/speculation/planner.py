"""Chooses how many drafts each row verifies, for the most tokens a second."""

from collections import Counter

from .drafter import Offer
from .step_times import StepTimes

MIN_GAIN = 1.04  # chances and times are estimates, and drafts cost a dispatch that neither counts


class Planner:
    def __init__(self, times: StepTimes, *, adaptive: bool) -> None:
        self._times, self._adaptive = times, adaptive
        self.most_rows = len(times.step) - 1
        rates = [rows / seconds if rows else 0.0 for rows, seconds in enumerate(times.step)]
        self._could_gain = [
            not adaptive or max(rates[rows:]) > MIN_GAIN * rate for rows, rate in enumerate(rates)
        ]

    def could_gain(self, rows: int) -> bool:
        """Whether a step of this many rows would be faster with drafts that were always right."""
        return rows < self.most_rows and self._could_gain[rows]

    def affords_masks(self, seconds: float) -> bool:
        """Whether a draft can be worth a grammar's mask that takes this long."""
        return not self._adaptive or seconds < self._times.step[1] / 2

    def plan(self, offers: list[Offer], rows: int, room: int, context: int = 0) -> list[int]:
        """Returns a count for each offer.

        The step samples `rows`, which attend to `context` tokens in all, and has `room` for more.
        """
        likeliest_first = sorted(
            (-chance, depth, index)
            for index, offer in enumerate(offers)
            for depth, chance in enumerate(offer.chances)
        )[: min(room, self.most_rows - rows)]
        taken = self._best_count(likeliest_first, offers, rows, context) if self._adaptive else None
        counts = [0] * len(offers)
        for _, _, index in likeliest_first[:taken]:
            counts[index] += 1
        trials = [index for index, offer in enumerate(offers) if offer.is_trial]
        if trials and sum(counts) < len(likeliest_first) and not any(counts[i] for i in trials):
            counts[min(trials, key=lambda index: offers[index].overhead)] = 1
        return counts

    def _best_count(
        self, drafts: list[tuple[float, int, int]], offers: list[Offer], rows: int, context: int
    ) -> int:
        times, tokens, rows_at_depth = self._times, float(rows), Counter[int]()
        extra = context * times.row_attention  # all the seconds that `times.step` leaves out
        best, best_rate = 0, MIN_GAIN * rows / (times.step[rows] + extra)
        for count, (minus_chance, depth, index) in enumerate(drafts, 1):
            offer = offers[index]
            tokens -= minus_chance
            extra += offer.context * times.draft_attention + (0 if depth else offer.overhead)
            if offer.runs_model:
                rows_at_depth[depth] += 1
                extra += times.draft[rows_at_depth[depth]] - times.draft[rows_at_depth[depth] - 1]
                extra += offer.context * times.drafter_attention
            if (rate := tokens / (times.step[rows + count] + extra)) > best_rate:
                best, best_rate = count, rate
        return best
