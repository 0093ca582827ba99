"""What each of vLLM's flags means here. `translate.py` applies these tables.

A flag that the command declares needs no row, unless vLLM has other values for it.
"""

from typing import NamedTuple

ALIASES = {
    "-tp": "--tensor-parallel-size",
    "--tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-dcp": "--decode-context-parallel-size",
    "-pcp": "--prefill-context-parallel-size",
    "-ep": "--enable-expert-parallel",
    "-q": "--quantization",
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-asc": "--api-server-count",
    "-sc": "--speculative-config",
    "-cc": "--compilation-config",
    "-ac": "--attention-config",
    "-O": "--optimization-level",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--shutdown-timeout": "--drain-seconds",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--spec-method": "--speculative-config.method",
    "--spec-model": "--speculative-config.model",
    "--spec-tokens": "--speculative-config.num_speculative_tokens",
    "--speculative-model": "--speculative-config.model",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
    "--ngram-prompt-lookup-min": "--speculative-config.prompt_lookup_min",
    "--ngram-prompt-lookup-max": "--speculative-config.prompt_lookup_max",
}

# The hub's client and JAX take these as variables.
VARIABLES = {
    "--download-dir": "HF_HUB_CACHE",
    "--hf-token": "HF_TOKEN",
    "--device": "JAX_PLATFORMS",
}
PLATFORMS = {"auto": "", "cuda": "cuda,cpu", "tpu": "tpu,cpu"}  # JAX's own spelling of a --device

# These may only repeat the value of another flag.
REPEATS = {
    "--tokenizer": "--model",
    "--hf-config-path": "--model",
    "--tokenizer-revision": "--revision",
}


class Reading(NamedTuple):
    """How some of vLLM's values for one of our flags are read."""

    theirs: str  # separated by spaces, in lower case; a * stands for any text
    ours: str | None  # `None` leaves the flag out
    why: str = ""


_NO_HALF = "there is no float16 arithmetic here; auto is float32 on a CPU with room, else bfloat16"
_OWN_FILES = (
    "the model's config.json, tokenizer and safetensors are read, as transformers saves them"
)
_FITS = "the context is the model's, cut to what the cache holds"
_ANY_CALLS = "we lack that parser, so calls follow the template's format or else a generic one"
_ANY_REASONING = (
    "we lack that parser, so reasoning is split off if the template has tags that we know"
)
_OWN_KERNELS = "the platform's own kernels serve"
_BACKENDS = "flash* triton* rocm* flex* *_attn *_mla* torch_sdpa xformers pallas"
# These are listed, so that a slip in one of our own names is still refused.
_PARSERS = """
    apertus beam cohere_* deepseek_v* dots ergo ernie* *gemma* gigachat* glm* granite* hf holo*
    hunyuan* hy_* inkling internlm jamba k2_* kimi_* lfm* ling* longcat mimo minicpm* minimax* muse*
    nemotron* olmo* openai* phi4* plamo* poolside* *pythonic qwen4 ripple seed_oss step* xlam zaya*
"""

VALUES = {
    "--dtype": [
        Reading("half float16 fp16", "auto", _NO_HALF),
        Reading("float fp32", "float32"),
        Reading("bf16", "bfloat16"),
    ],
    "--max-model-len": [Reading("auto -1", None, _FITS)],
    "--quantization": [
        Reading("none", None),
        Reading("int8_per_channel_weight_only", "int8"),
        Reading("awq_marlin auto_awq", "awq", _OWN_KERNELS),
        Reading("gptq_marlin auto_gptq", "gptq", _OWN_KERNELS),
        Reading("gpt_oss_mxfp4", "mxfp4"),
        Reading("fbgemm_fp8", "fp8"),
        Reading("moe_wna16", None, _OWN_KERNELS),
        Reading("compressed_tensors", "compressed-tensors"),
    ],
    "--load-format": [
        Reading("hf mistral fastsafetensors runai_streamer instanttensor", "auto", _OWN_FILES)
    ],
    "--attention-backend": [Reading(_BACKENDS, "auto", _OWN_KERNELS)],
    "--tool-call-parser": [
        Reading("qwen3_json", "hermes"),
        Reading("llama4_json", "llama3_json"),
        Reading("granite_toolcall_parser", "qwen3_coder"),
        Reading(_PARSERS, "auto", _ANY_CALLS),
    ],
    "--reasoning-parser": [
        Reading("granite_thinking_parser nemotron_v3", "qwen3"),
        Reading(_PARSERS, "auto", _ANY_REASONING),
    ],
}

# For a value of one of our flags that we lack.
VALUE_ADVICE = {
    "--quantization": "serve FP8, compressed-tensors, MXFP4, AWQ or GPTQ weights with no flag, "
    "or the original ones with --quantization int8",
    "--kv-cache-dtype": "use fp8, which is E4M3, or auto, which is the --dtype",
    "--load-format": "only safetensors weights are read",
}

# Flags that cannot change a reply here, by the reason. One that ends in = takes a value, and one
# that ends in ... takes several. Each switch also has its opposite, such as --no-enforce-eager.
NO_OPS = {
    "no code from a model runs": "--trust-remote-code --code-revision=",
    "tool calls are always parsed, as the template writes them": "--enable-auto-tool-choice",
    "reasoning is split off as --reasoning-parser says": "--enable-reasoning",
    "XLA compiles every shape at start-up": """
        --enforce-eager --compilation-config= --optimization-level= --max-seq-len-to-capture=
        --max-cudagraph-capture-size= --cudagraph-capture-sizes... --cuda-graph-sizes...""",
    _OWN_KERNELS: """
        --attention-config= --kernel-config= --moe-backend= --linear-backend= --performance-mode=
        --enable-flashinfer-autotune --disable-cascade-attn --disable-custom-all-reduce
        --all2all-backend=""",
    "a preempted request is recomputed, and never swapped": "--swap-space= --preemption-mode=",
    "long prompts always run in chunks of --max-num-batched-tokens": """
        --enable-chunked-prefill --long-prefill-token-threshold= --max-num-partial-prefills=
        --max-long-partial-prefills=""",
    "tool_choice none always leaves the tools out": "--exclude-tools-when-tool-choice-none",
    "the host always prepares a step while the device runs the last": """
        --async-scheduling --num-scheduler-steps=""",
    "the engine can always sleep; --enable-admin-routes serves /sleep": "--enable-sleep-mode",
    "the host holds any number of adapters": "--max-cpu-loras=",
    "adapters are split over the devices as their layers are": "--fully-sharded-loras",
    "there is one paged cache, keyed by SHA-256": """
        --use-v2-block-manager --disable-hybrid-kv-cache-manager --prefix-caching-hash-algo=""",
    "experts are split over the devices as the other weights are": "--enable-expert-parallel",
    "one process serves, and drives all of a host's devices": """
        --distributed-executor-backend= --worker-use-ray --api-server-count=
        --disable-frontend-multiprocessing --max-parallel-loading-workers=""",
    "the log has the server's load, and no line or text of a request that succeeds": """
        --disable-log-requests --enable-log-outputs --disable-log-stats --max-log-len=
        --disable-uvicorn-access-log --uvicorn-log-level= --log-level= --use-tqdm-on-load
        --disable-access-log-for-endpoints=""",
    "only text is served": """
        --language-model-only --limit-mm-per-prompt= --allowed-local-media-path=
        --allowed-media-domains... --media-io-kwargs= --mm-processor-kwargs= --mm-encoder-tp-mode=
        --mm-processor-cache-gb= --mm-processor-cache-type= --mm-encoder-attn-backend=
        --disable-mm-preprocessor-cache --disable-chunked-mm-input --skip-mm-profiling""",
    _OWN_FILES: """
        --tokenizer-mode= --config-format= --model-impl= --safetensors-load-strategy=
        --model-loader-extra-config= --ignore-patterns...""",
    "a turn's text parts are joined for the template": "--chat-template-content-format=",
    "xgrammar enforces every constraint": """
        --guided-decoding-backend= --structured-outputs-config.backend=""",
    "usage always counts cached tokens": "--enable-prompt-tokens-details",
    "every reply has an x-request-id": "--enable-request-id-headers",
}

# Flags that ask for what we lack, by the advice. The values after = ask for nothing, and so are
# accepted; `off` is a switch's opposite. A * stands for any text.
REFUSED = {
    "use --tensor-parallel-size to split the model": """
        --pipeline-parallel-size=1 --decode-context-parallel-size=1
        --prefill-context-parallel-size=1""",
    "`serve --data-parallel-size` runs replicas on one host; for more, use a router": """
        --data-parallel-size=1 --data-parallel-size-local=1 --data-parallel-*""",
    "use --coordinator-address, --num-processes and --process-id": """
        --nnodes=1 --node-rank=0 --master-addr --master-port --headless=off""",
    "choose devices with CUDA_VISIBLE_DEVICES": "--device-ids",
    "size the cache with --kv-cache-tokens or --gpu-memory-utilization": """
        --kv-cache-memory-bytes --kv-cache-memory --num-gpu-blocks-override
        --cache-max-entry-count""",
    "the cache's scales are not measured while serving": "--calculate-kv-scales=off",
    "the model and its cache stay on the devices; try --quantization int8": """
        --cpu-offload-gb=0|0.0 --kv-offloading-* --offload-* --kv-transfer-config""",
    "speculation's settings are keys of --speculative-config": "--speculative-* --spec-*",
    "adapters are for the text model, and keep its dtype and vocabulary": """
        --lora-dtype=auto --*lora*""",
    "only text generation is served": """
        --task=auto|generate --runner=auto|generate --convert=auto|none --pooler-config
        --enable-prompt-embeds=off""",
    "put a proxy in front of the server for that": """
        --ssl-* --root-path --uds --middleware --disable-fastapi-docs=off""",
    "--allowed-origins allows every method and header, and no cookies": """
        --allowed-methods=["*"] --allowed-headers=["*"] --allow-credentials=off""",
    "no plug-in is loaded": "--*-plugin --logits-processors --worker-cls --worker-extension-cls",
    "no state-space model is served": "--mamba-*",
    "requests share the slots, in the order of their priority": "--scheduling-policy=fcfs|priority",
    "only `serve` gathers a stream's tokens": "--stream-interval=1",
    "a request may ask for up to 20": "--max-logprobs=20",
    "a reply's role is always assistant": "--response-role=assistant",
    "a layer keeps its window; --hf-overrides can change it": "--disable-sliding-window=off",
    "the tokenizer always loads, and a prompt may still be token ids": "--skip-tokenizer-init=off",
    "send chat_template_kwargs in each request": "--default-chat-template-kwargs={}",
    "send return_token_ids in each request": "--return-tokens-as-token-ids=off",
    "send stream_options.include_usage in each request": "--enable-force-include-usage=off",
    "use --reasoning-parser; constraints need no settings": """
        --structured-outputs-config={"backend":"xgrammar"}|{"backend":"auto"}""",
    "choose the template with --chat-template": "--trust-request-chat-template=off",
    "use --max-waiting-requests": "--max-num-queued-*",
    "there are no traces; see /metrics": "--otlp-traces-endpoint --collect-detailed-traces",
    # The rest are LMDeploy's.
    VALUE_ADVICE["--quantization"]: "--model-format=hf",
    "use --host": "--server-name",
    "use --port": "--server-port",
    "use --served-model-name": "--model-name",
    "use --api-key": "--api-keys",
    "use --max-model-len": "--session-len",
    "use --max-num-seqs": "--max-batch-size",
    "use --allowed-origins": "--allow-origins",
}
