"""A dropped donation changes no token: it only copies the KV cache in every step."""

import jax
import numpy as np
import pytest

from tests.conftest import SMALL
from tests.engine.helpers import each_path
from tokenloom.engine.config import EngineConfig
from tokenloom.engine.distributed.sharding import choose_mesh
from tokenloom.engine.loader.assemble import load_weights
from tokenloom.engine.loader.checkpoint import Checkpoint
from tokenloom.engine.runner.executor import Command, Executor, idle_row
from tokenloom.engine.runner.input_batch import pack_pairs, pack_step
from tokenloom.engine.runner.layout_planner import plan_layout
from tokenloom.engine.runner.programs import Programs
from tokenloom.sampling.ops.state import flatten_row


def make_executor(config):
    source = Checkpoint(config)
    mesh = choose_mesh(source.arch, jax.local_devices(), 1, jax.local_device_count())
    layout = plan_layout(config, source, mesh, free=2**34)
    weights = load_weights(source.reader(), source.arch, layout.numerics, mesh)
    return Executor(layout, Programs(layout), weights)


def donated_by(executor, command, *arrays):
    """The names of the executor's arrays that the command consumed. JAX deletes what is donated."""
    held = {
        "weights": [executor.weights.embed_and_head, executor.weights.layers],
        "caches": executor.caches,
        "page table": executor.page_tables,
        "held rows": executor._held,
        "sampler state": executor._state,
        "last tokens": executor.recent,
        "hidden states": executor.hidden,
        "empty grammar masks": executor._no_grammar,
    }
    leaves = {name: jax.tree.leaves(tree) for name, tree in held.items()}
    executor.run(command, *arrays)
    deleted = {name: {leaf.is_deleted() for leaf in each} for name, each in leaves.items()}
    assert {True, False} not in deleted.values(), f"only partly donated: {deleted}"
    return {name for name, flags in deleted.items() if True in flags}


@each_path
@pytest.mark.usefixtures("one_bucket")
def test_each_command_donates_what_it_updates_and_nothing_else(backend, byte_model):
    settings = SMALL | {"attention_backend": backend, "tensor_parallel_size": 1}
    executor = make_executor(EngineConfig(model=str(byte_model), **settings))
    limits, vocab_size = executor.layout.limits, executor.layout.arch.vocab_size

    slot_and_pages = np.zeros(1 + limits.pages_for(limits.max_model_len), np.int32)
    row = np.concatenate([slot_and_pages, flatten_row(idle_row(vocab_size))])
    assert donated_by(executor, Command.ADMIT, row) == {"page table", "sampler state"}
    assert donated_by(executor, Command.RECOUNT, np.array([0, 7], np.int32)) == {"sampler state"}

    step = pack_step([], limits, limits.token_buckets[0])
    assert donated_by(executor, Command.FORWARD, step) == {"caches", "page table"}

    pairs = pack_pairs([], limits.row_buckets[0], limits.padding_slot)
    no_masks = np.zeros((0, 1 + executor.mask_words), np.int32)
    assert donated_by(executor, Command.SAMPLE, pairs, no_masks) == {"sampler state"}
    assert donated_by(executor, Command.HOLD, pack_pairs([], 4, 4)) == {"held rows"}
    assert (
        donated_by(executor, Command.SCORE, pack_pairs([], limits.prompt_logprobs_rows, 0)) == set()
    )
