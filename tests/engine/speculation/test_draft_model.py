"""When a draft model runs, and what it holds, over the toy device."""

from dataclasses import replace

import pytest

from tests.engine.core.test_state_machine import FULL, Engine
from tokenloom.engine.runner.executor import Command
from tokenloom.engine.scheduler.chunks import Chunk
from tokenloom.engine.speculation.step_times import StepTimes

ROOMY = replace(FULL, max_model_len=64, pool_sizes=(200,), max_num_batched_tokens=32, max_drafts=3)


@pytest.fixture
def start(monkeypatch):
    def start(reads_first, **limits):
        monkeypatch.setattr(Engine, "limits", replace(ROOMY, **limits))
        monkeypatch.setattr(Engine, "speculation", ("draft model", reads_first))
        engine = Engine()
        engine.core.speculator.drafters[0]._guesser.share = 0
        return engine

    return start


def drafts_in_each_step(engine, steps):
    """For each step, the number of drafts of each request, oldest first."""
    counts, forward = [], engine.core.runner.forward

    def note(chunks):
        sizes = {chunk.sequence: chunk.size for chunk in chunks}
        counts.append([sizes.get(each, 1) - 1 for each in engine.scheduler.running])
        forward(chunks)

    engine.core.runner.forward = note
    for _ in range(steps):
        engine.core.step(lambda _: None)
    return counts


def test_no_token_that_has_been_read_waits_for_the_draft_model(start):
    engine, seen = start(reads_first=True), []
    run = engine.core.runner._run

    def note(command, *arrays):
        if command in (Command.DRAFT_FORWARD, Command.DRAFT_LOOP):
            (sequence,) = engine.scheduler.running
            delivered = len(engine.events[sequence.request.id, 0])
            seen.append(command)
            assert delivered == sequence.output_length > 0
        return run(command, *arrays)

    engine.core.runner._run = note
    for first in 0, 1:  # the second comes while the engine reads each step first
        engine.arrive([first] * 7, 17, ignore_eos=True)
        engine.teardown()
    assert seen.count(Command.DRAFT_FORWARD) == 2 < seen.count(Command.DRAFT_LOOP)


def test_a_full_batch_has_all_its_drafts_when_the_cache_has_entries_for_them(start):
    engine = start(reads_first=False, state_entries=4 * (3 + 3))
    for index in range(4):
        engine.arrive([index, 0], 60, ignore_eos=True)
    assert drafts_in_each_step(engine, 6)[-3:] == [[3] * 4] * 3


def test_a_request_that_stops_drafting_leaves_its_entries_to_the_others(start):
    engine = start(reads_first=False, state_entries=12)
    for index in range(2):
        engine.arrive([index, 0], 60, ignore_eos=True)
    assert drafts_in_each_step(engine, 4)[-1] == [3, 0]
    drafter, oldest = engine.core.speculator.drafters[1], engine.scheduler.running[0]
    offer = drafter.offer
    drafter.offer = lambda sequence, most: None if sequence is oldest else offer(sequence, most)
    assert drafts_in_each_step(engine, 5)[-1] == [0, 3]


def test_a_dearer_draft_model_must_be_surer_to_go_on(start):
    engine = start(reads_first=True)
    engine.arrive([0], 60)
    drafter, (sequence,) = engine.core.speculator.drafters[1], engine.scheduler.waiting

    def rule(seconds, context=0):
        drafter._times = StepTimes([0, *[1] * 8], [0, seconds], drafter_attention=0.01)
        return drafter._stopping_rule(Chunk(sequence, context, 4, True))

    assert rule(0).enough == 0 < rule(0.1).enough < rule(0.3).enough < rule(0.9).enough == 1
    assert rule(0.1, context=20) == pytest.approx(rule(0.3))
    # A draft of the usual probability, a half, has the chance that drafts start with.
    assert (rule(0.1).most, (1 + rule(0.1).floor) / 2) == (3, pytest.approx(0.7))
