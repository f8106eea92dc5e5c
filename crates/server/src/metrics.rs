//! What `/metrics` reports.

use std::sync::atomic::AtomicU64;

use prometheus_client::{
    metrics::{
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::ConstGauge,
    },
    registry::Registry,
};
use tailrace_engine::Stats;

use crate::{Generator, latencies::Latencies};

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Counted by route and status.
pub(crate) type Responses = Family<[(&'static str, String); 2], Counter<u64, AtomicU64>>;

pub(crate) fn render(responses: &Responses, generator: Option<&Generator>) -> String {
    let mut registry = Registry::default();
    let stats = generator.map(|generator| generator.engine().stats()).unwrap_or_default();
    let own = registry.sub_registry_with_prefix("tailrace");
    own.register("http_responses", "Responses by route and status", responses.clone());
    register_stats(own, &stats);
    if let Some(Latencies { queue, first_token, token_gap }) = generator.map(Generator::latencies) {
        own.register("queue_time_seconds", "From being queued to the first step", queue.clone());
        own.register("first_token_seconds", "From arrival to the first token", first_token.clone());
        own.register("token_gap_seconds", "Between one token and the next", token_gap.clone());
    }

    // Routers read these names. Cached prefixes count as free, since they give way to any request.
    let in_use =
        stats.kv_cache_bytes.saturating_sub(stats.prefix_cache_bytes) as f64 / stats.kv_cache_budget.max(1) as f64;
    registry.register("vllm:num_requests_running", "Sequences running", ConstGauge::new(stats.running as i64));
    registry.register("vllm:num_requests_waiting", "Sequences waiting", ConstGauge::new(stats.waiting as i64));
    registry.register("vllm:kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1", ConstGauge::new(in_use));

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

fn register_stats(registry: &mut Registry, stats: &Stats) {
    for (name, help, value) in [
        ("requests_running", "Sequences running", stats.running),
        ("requests_waiting", "Sequences queued or preempted", stats.waiting),
        ("kv_bytes", "The KV cache and image encodings, the prefix cache included", stats.kv_cache_bytes),
        ("kv_budget_bytes", "What the memory limit leaves for them", stats.kv_cache_budget),
        ("prefix_cache_bytes", "Held by the prefix cache", stats.prefix_cache_bytes),
        ("memory_weights_bytes", "The model's weights", stats.memory.weights),
        ("memory_active_bytes", "Live arrays, weights included", stats.memory.active),
        ("memory_pooled_bytes", "Freed, but kept for reuse", stats.memory.pooled),
        ("memory_peak_bytes", "The most that live arrays have held", stats.memory.peak),
        ("memory_limit_bytes", "The memory limit", stats.memory.limit),
    ] {
        registry.register(name, help, ConstGauge::new(value as f64));
    }
    let offload = stats.memory.offload.unwrap_or_default();
    if stats.memory.offload.is_some() {
        let hit_rate = offload.hits as f64 / (offload.hits + offload.misses).max(1) as f64;
        registry.register("expert_hit_rate", "Share of needed experts that were in memory", ConstGauge::new(hit_rate));
    }
    for (name, help, value) in [
        ("expert_hits", "Offloaded experts that were in memory when a step needed them", offload.hits),
        ("expert_misses", "Offloaded experts that a step had to read", offload.misses),
        ("expert_read_bytes", "Bytes of experts read from the checkpoint", offload.bytes_read),
        ("prompt_tokens", "Prompt tokens, cached ones included", stats.prompt_tokens),
        ("generated_tokens", "Tokens generated", stats.generated_tokens),
        ("cached_tokens", "Prompt tokens served by the prefix cache", stats.cached_tokens),
        ("disk_cached_tokens", "Those of them that came from the disk cache", stats.restored_tokens),
        ("trimmed_tokens", "Tokens dropped to keep a cache under its cap", stats.trimmed_tokens),
        ("preemptions", "Sequences preempted", stats.preemptions),
    ] {
        registry.register(name, help, ConstCounter::new(value));
    }
}
