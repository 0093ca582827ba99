"""Guessing and looking ahead cost drafts when they are slow or fail, and never a step."""

import threading
from itertools import count
from types import SimpleNamespace

import pytest

from tokenloom.engine.core.grammar_masks import GrammarMaskFiller
from tokenloom.engine.speculation import host
from tokenloom.engine.speculation.guesser import Guess


class Row:
    in_flight, finished = 0, False

    def __init__(self, grammar=None):
        self.request = SimpleNamespace(grammar=grammar)


def drafter_of(guess, **options):
    forgotten = []
    guesser = SimpleNamespace(guess=guess, forget=forgotten.append)
    return host.HostDrafter(None, guesser, **options), forgotten


def test_a_stuck_grammar_holds_up_no_row(monkeypatch):
    gate, slow, other, plain = threading.Event(), Row("slow"), Row("quick"), Row()
    drafter, forgotten = drafter_of(
        lambda row, _: (row is not slow or gate.wait()) and Guess([1], [0.5])
    )
    assert [bool(drafter.offer(row, 1)) for row in (slow, other, plain)] == [False, False, True]
    slow.finished = True
    gate.set()
    drafter._stuck[1].result()
    drafter.draft([])
    monkeypatch.setattr(host, "PATIENCE_SECONDS", 60)
    assert drafter.offer(other, 1).chances == [0.5]
    assert forgotten == [slow]
    drafter.close()


def test_guessing_keeps_to_its_allowance(monkeypatch):
    monkeypatch.setattr(host, "time", SimpleNamespace(perf_counter=count().__next__))
    (drafter, _), offers = drafter_of(lambda *_: Guess([1], [1.0]), allowance=2.5), 0
    for _ in range(100):
        offers += sum(bool(drafter.offer(Row(), 1)) for _ in range(10))
        drafter.draft([])
    assert offers == pytest.approx(250, abs=1)


def test_a_fault_costs_the_guess_and_is_logged_once(caplog):
    drafter, _ = drafter_of(lambda *_: 1 / 0)
    assert [drafter.offer(Row(), 1) for _ in range(3)] == [None] * 3
    assert caplog.text.count("ZeroDivisionError") == 1


def test_looking_ahead_ends_once_the_device_is_idle(monkeypatch):
    monkeypatch.setattr("tokenloom.engine.core.grammar_masks.LOOKAHEAD_PATIENCE", -1)
    monkeypatch.setattr("tokenloom.engine.core.grammar_masks.SLOW_SECONDS", 60)

    class Matcher:
        fill_seconds, masks = 0, 0

        def expect(self, drafts, must_hurry):
            self.drafts, self.must_hurry, self.wants_fill = drafts, must_hurry, True

        def fill(self):
            while self.masks < len(self.drafts) and not self.must_hurry():
                self.masks += 1

    first, second, filler = Matcher(), Matcher(), GrammarMaskFiller(2)
    filler.look_ahead({first: [7] * 4, second: [7] * 4}, lambda: second.masks >= 1)
    assert (first.masks, second.masks) == (4, 1)
    filler.close()
