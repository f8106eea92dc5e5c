//! What `/metrics` reports.

use std::{fmt, sync::atomic::AtomicU64};

use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder},
    metrics::{
        MetricType, TypedMetric,
        counter::{ConstCounter, Counter},
        family::Family,
        gauge::ConstGauge,
    },
    registry::Registry,
};
use tailrace_engine::Stats;

use crate::{counters, registry::Figures};

pub(crate) const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// Counted by route and status.
pub(crate) type Responses = Family<[(&'static str, String); 2], Counter<u64, AtomicU64>>;

/// A name, its help, and where its value is.
type Gauge = (&'static str, &'static str, fn(&Stats) -> usize);

const MODEL_GAUGES: &[Gauge] = &[
    ("requests_running", "Sequences running", |it| it.running),
    ("requests_waiting", "Sequences queued or preempted, and requests that wait for a load", |it| it.waiting),
    ("kv_bytes", "The KV cache and image encodings, the prefix cache included", |it| it.kv_cache_bytes),
    ("kv_budget_bytes", "What the memory limit leaves for them", |it| it.kv_cache_budget),
    ("prefix_cache_bytes", "Held by the prefix cache", |it| it.prefix_cache_bytes),
    ("memory_weights_bytes", "The model's weights", |it| it.memory.weights),
];

/// Every loaded model reports these for the whole process.
const PROCESS_GAUGES: &[Gauge] = &[
    ("memory_active_bytes", "Live arrays, weights included", |it| it.memory.active),
    ("memory_pooled_bytes", "Freed, but kept for reuse", |it| it.memory.pooled),
    ("memory_peak_bytes", "The most that live arrays have held", |it| it.memory.peak),
    ("memory_limit_bytes", "The memory limit", |it| it.memory.limit),
];

pub(crate) fn render(responses: &Responses, models: &[Figures]) -> String {
    let mut registry = Registry::default();
    let own = registry.sub_registry_with_prefix("tailrace");
    own.register("http_responses", "Responses by route and status", responses.clone());
    register_models(own, models);
    let stats = || models.iter().map(|model| &model.stats);
    for &(name, help, read) in PROCESS_GAUGES {
        own.register(name, help, ConstGauge::new(stats().map(read).max().unwrap_or(0) as f64));
    }

    // Routers read these names, and expect one sample of each. Cached prefixes count as free, since they give way to
    // any request.
    let in_use =
        |it: &Stats| it.kv_cache_bytes.saturating_sub(it.prefix_cache_bytes) as f64 / it.kv_cache_budget.max(1) as f64;
    let fullest = ConstGauge::new(stats().map(in_use).fold(0.0, f64::max));
    let sum = |read: fn(&Stats) -> usize| ConstGauge::new(stats().map(read).sum::<usize>() as i64);
    registry.register("vllm:num_requests_running", "Sequences running", sum(|it| it.running));
    registry.register("vllm:num_requests_waiting", "Sequences waiting", sum(|it| it.waiting));
    registry.register("vllm:kv_cache_usage_perc", "Share of the KV cache in use, 0 to 1", fullest);

    let mut text = String::new();
    prometheus_client::encoding::text::encode(&mut text, &registry).expect("writing to a string cannot fail");
    text
}

fn register_models(registry: &mut Registry, models: &[Figures]) {
    let gauge = |value: usize| Some(ConstGauge::new(value as f64));
    for &(name, help, read) in MODEL_GAUGES {
        registry.register(name, help, ByModel::new(models, |it| gauge(read(&it.stats))));
    }
    for (index, (name, help)) in counters::descriptions().enumerate() {
        registry.register(name, help, ByModel::new(models, |it| Some(ConstCounter::new(it.totals.0[index]))));
    }
    let hit_rate = ByModel::new(models, |it| {
        let offload = it.stats.memory.offload?;
        Some(ConstGauge::new(offload.hits as f64 / (offload.hits + offload.misses).max(1) as f64))
    });
    registry.register("expert_hit_rate", "Share of needed experts that were in memory", hit_rate);

    let loaded = ByModel::new(models, |it| gauge(it.is_loaded.into()));
    let loads = ByModel::new(models, |it| Some(ConstCounter::new(it.loads)));
    let share = ByModel::new(models, |it| it.name.as_ref().and(gauge(it.memory_bytes)));
    registry.register("model_loaded", "1 while the model is in memory", loaded);
    registry.register("model_loads", "Times that the model has been loaded", loads);
    registry.register("model_share_bytes", "The model's share of the memory limit", share);

    let queue = ByModel::new(models, |it| Some(it.latencies.as_ref()?.queue.clone()));
    let first_token = ByModel::new(models, |it| Some(it.latencies.as_ref()?.first_token.clone()));
    let token_gap = ByModel::new(models, |it| Some(it.latencies.as_ref()?.token_gap.clone()));
    registry.register("queue_time_seconds", "From being queued to the first step", queue);
    registry.register("first_token_seconds", "From arrival to the first token", first_token);
    registry.register("token_gap_seconds", "Between one token and the next", token_gap);
}

/// A sample for each model, with the label `model` unless the server has only one.
#[derive(Debug)]
struct ByModel<M>(Vec<(Option<String>, M)>);

impl<M> ByModel<M> {
    fn new(models: &[Figures], sample: impl Fn(&Figures) -> Option<M>) -> Self {
        // The library writes a label's value as it is given.
        let escaped = |name: &str| name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
        Self(models.iter().filter_map(|model| Some((model.name.as_deref().map(escaped), sample(model)?))).collect())
    }
}

impl<M: EncodeMetric + TypedMetric> EncodeMetric for ByModel<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        for (name, sample) in &self.0 {
            match name {
                Some(name) => sample.encode(encoder.encode_family(&[("model", name.as_str())])?)?,
                None => return sample.encode(encoder),
            }
        }
        Ok(())
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }

    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
