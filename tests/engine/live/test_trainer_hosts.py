"""A trainer on two processes, with an engine on each, passes arrays that span both of them."""

import json
import socket
import subprocess
import sys

import pytest

PROMPT = [70, 80, 90]
TRAINER = f"""
import json, sys
import jax
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import load_file

address, process, model, weights = sys.argv[1:]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, int(process), cluster_detection_method="deactivate")
from tokenloom.engine import LLM
from tokenloom.sampling import SamplingParams

spread = NamedSharding(jax.make_mesh((4,), ("fsdp",)), PartitionSpec("fsdp"))
arrays = {{
    name: jax.make_array_from_callback(x.shape, spread, x.__getitem__)
    for name, x in load_file(weights).items()
}}
assert not any(array.is_fully_addressable for array in arrays.values())
with LLM(model, load_format="dummy", max_num_seqs=1, max_num_batched_tokens=1) as llm:
    llm.update_weights(arrays)
    (result,) = llm.generate({PROMPT}, SamplingParams(temperature=0, max_tokens=8))
print(json.dumps(result.choices[0].token_ids))
"""


@pytest.mark.slow
def test_each_hosts_engine_takes_the_global_arrays(new, new_model, tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    (tmp_path / "config.json").write_bytes((new_model / "config.json").read_bytes())
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [
        subprocess.Popen(
            [
                sys.executable,
                "-c",
                TRAINER,
                address,
                host,
                tmp_path,
                new_model / "model.safetensors",
            ],
            stdout=subprocess.PIPE,
        )
        for host in "01"
    ]
    try:
        replies = [json.loads(host.communicate(timeout=300)[0].splitlines()[-1]) for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    expected = new.logprobs(PROMPT + replies[0])[len(PROMPT) - 1 : -1].argmax(axis=1)
    assert replies == [expected.tolist()] * 2
    assert len(expected) == 8
