"""The server's counters as Prometheus metrics, under the names that vLLM's dashboards read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import CollectorRegistry, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from ...engine.stats import SECONDS, EngineStats

# Each table maps a metric's name to its field of `EngineStats` and its help text.
_GAUGES = {
    "vllm:num_requests_running": ("running", "Requests that hold a slot."),
    "vllm:num_requests_waiting": ("waiting", "Requests in the queue."),
    "vllm:kv_cache_usage_perc": ("cache_usage", "Pages held, 0 to 1; evictable ones are free."),
}
_COUNTERS = {
    "vllm:prompt_tokens": ("prompt_tokens", "Prompt tokens, cached ones included."),
    "vllm:generation_tokens": ("generation_tokens", "Tokens generated."),
    "vllm:num_preemptions": ("preemptions", "Times a request gave up its pages."),
    "vllm:prefix_cache_hits": ("prefix_hits", "Prompt tokens found in the prefix cache."),
    "vllm:prefix_cache_queries": ("prefix_queries", "Prompt tokens looked up in the prefix cache."),
    "vllm:spec_decode_num_drafts": ("drafts", "Times a request had draft tokens verified."),
    "vllm:spec_decode_num_draft_tokens": ("draft_tokens", "Draft tokens verified."),
    "vllm:spec_decode_num_accepted_tokens": ("accepted_tokens", "Draft tokens accepted."),
    "tokenloom:logprob_failures": ("logprob_failures", "Times a reply lost its logprobs."),
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": ("time_to_first_token", "From arrival to the first token."),
    "vllm:inter_token_latency_seconds": ("inter_token_latency", "Between a request's tokens."),
    "vllm:e2e_request_latency_seconds": ("request_latency", "From arrival to the last token."),
    "vllm:request_queue_time_seconds": ("queue_time", "From arrival to the first step."),
}
_REPLICAS = {
    "tokenloom:replica_ready": (GaugeMetricFamily, "ready", "1 while it can serve, or else 0."),
    "tokenloom:replica_requests": (CounterMetricFamily, "requests", "Prompts sent to it."),
    "tokenloom:replica_restarts": (CounterMetricFamily, "restarts", "Times its process ended."),
}


@dataclass(eq=False)
class _ServerCollector(Collector):
    read_stats: Callable[[], EngineStats]
    refusals: Mapping[tuple[str, int], int]
    model_name: str

    def collect(self) -> Iterator[Metric]:
        stats, labels, values = self.read_stats(), ["model_name"], [self.model_name]
        for family, table in (GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS):
            for name, (field, text) in table.items():
                metric = family(name, text, labels=labels)
                metric.add_metric(values, getattr(stats, field))
                yield metric

        edges = [*map(str, SECONDS), "+Inf"]
        for name, (field, text) in _HISTOGRAMS.items():
            histogram = getattr(stats, field)
            buckets = list(zip(edges, accumulate(histogram.counts), strict=True))
            metric = HistogramMetricFamily(name, text, labels=labels)
            metric.add_metric(values, buckets, histogram.total)
            yield metric

        metric = CounterMetricFamily(
            "vllm:request_success", "Requests that ended.", labels=[*labels, "finished_reason"]
        )
        for reason, count in stats.finished.items():
            metric.add_metric([*values, reason], count)
        yield metric

        metric = CounterMetricFamily(
            "tokenloom:compilations", "Programs built; constant once ready.", labels=labels
        )
        metric.add_metric(values, stats.compilations)
        yield metric

        metric = CounterMetricFamily(
            "tokenloom:refusals", "Requests given an error.", labels=[*labels, "route", "status"]
        )
        for (route, status), count in self.refusals.items():
            metric.add_metric([*values, route, str(status)], count)
        yield metric

        for name, (family, field, text) in _REPLICAS.items() if stats.replicas else ():
            metric = family(name, text, labels=[*labels, "replica"])
            for index, replica in enumerate(stats.replicas):
                metric.add_metric([*values, str(index)], getattr(replica, field))
            yield metric


def create_registry(
    read_stats: Callable[[], EngineStats], refusals: Mapping[tuple[str, int], int], model_name: str
) -> CollectorRegistry:
    registry = CollectorRegistry()
    registry.register(_ServerCollector(read_stats, refusals, model_name))
    ProcessCollector(registry=registry)
    return registry
