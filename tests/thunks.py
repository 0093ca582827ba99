"""Finds where the host would wait for a GPU, in the thunks that XLA compiles a program to.

The host reads a loop's condition or a branch's index back from the card, unless that thunk is in a
command buffer, which runs as a CUDA graph.
"""

import re
import tempfile
from pathlib import Path

import jax
import numpy as np

from tokenloom.engine.runner.executor import idle_row
from tokenloom.engine.runner.input_batch import pack_pairs
from tokenloom.engine.runner.model_runner import RECOUNT_TOKENS
from tokenloom.engine.runner.precompile import Tracer
from tokenloom.engine.runner.programs import Programs
from tokenloom.sampling.ops.state import flatten_row

# Outside a command buffer, these only add work to a stream. Any other kind counts as a wait.
ENQUEUED = re.compile(
    "k(Kernel|CustomKernel|CustomCall|Gemm|CublasLtMatmul|CuDnn|Copy|Memzero|Memset32BitValue"
    "|Sequential|PartitionId|ReplicaId|WaitForStreams|Async(Start|Done)"
    "|(AllReduce|AllGather|AllToAll|Group)(Start|Done)?)"
)


def every_program(layout):
    """Trace all that the executor can dispatch, at every bucket."""
    programs = Programs(layout)
    tracer = Tracer(layout, programs)
    tables, state, limits = tracer._page_tables, tracer._state, layout.limits
    pages = sum(table.shape[1] for table in tables)
    row = np.pad(flatten_row(idle_row(layout.arch.vocab_size)), (1 + pages, 0))
    yield programs.admit.trace(row, tables, state)
    yield from speculation_helpers(tracer)
    yield programs.hold.trace(tracer._hidden, pack_pairs([], limits.max_num_seqs, 0), tracer._held)
    yield programs.recount.trace(np.zeros(1 + RECOUNT_TOKENS, np.int32), state)
    yield from tracer.every_bucket()


def speculation_helpers(tracer):
    """The small programs that only speculation has."""
    programs, limits = tracer._programs, tracer._limits
    if limits.max_drafts:
        guesses = pack_pairs([], limits.max_num_seqs, 0, 3 + 2 * limits.max_drafts)
        yield programs.guess.trace(guesses, tracer._state.rows.position, tracer._recent)
    if draft := tracer._draft:
        pages = np.zeros(1 + sum(table.shape[1] for table in draft._page_tables), np.int32)
        yield programs.draft.set_pages.trace(pages, draft._page_tables)


def callbacks(lowered):
    """A call into Python waits for its inputs, though its thunk is a custom call like any other."""
    return re.findall(r"custom_call @(\w*callback\w*)", lowered.as_text())


def waits(traced):
    return compile_and_find_waits(traced)[1]


def compile_and_find_waits(traced):
    """Compile a program, and return it with the kinds of its thunks that wait, in any branch."""
    lowered = traced.lower()
    with tempfile.TemporaryDirectory() as folder:
        compiled = lowered.compile({"xla_dump_to": folder})
        # If XLA made command buffers, it dumps the thunks again, under a longer name.
        dump = max(Path(folder).glob("*thunk_sequence*.txt"), key=lambda path: len(path.name))
        thunks = re.findall(r"(?m)^( *)\d+: (k\w+)", dump.read_text())
    assert thunks, "the dump's format has changed"
    found, outermost = callbacks(lowered), None
    for indent, kind in thunks:
        outermost = outermost if indent else kind
        if outermost != "kCommandBuffer" and not ENQUEUED.fullmatch(kind):
            found.append(kind)
    return compiled, found


def check_that_nothing_waits(layout):
    """Options are data, so the sampler's branches cover greedy, filtered and all other rows."""

    def loop_in_a_branch(x):
        def halve():
            return jax.lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)

        return jax.lax.cond(x > 8, halve, lambda: x)

    control = jax.jit(loop_in_a_branch).trace(
        Tracer(layout, Programs(layout))._array((), "float32")
    )
    assert waits(control) == ["kConditional", "kWhile"]
    waiting = [(each.fun_name, found) for each in every_program(layout) if (found := waits(each))]
    assert not waiting, waiting
