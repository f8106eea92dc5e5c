//! The engine's counters. They start from zero at each load, so a model's are summed over its loads.

use std::ops::AddAssign;

use tailrace_engine::{OffloadUse, Stats};

/// A name, its help, and where its value is.
type Counter = (&'static str, &'static str, fn(&Stats) -> u64);

const COUNTERS: &[Counter] = &[
    ("expert_hits", "Offloaded experts that were in memory when a step needed them", |it| offload(it).hits),
    ("expert_misses", "Offloaded experts that a step had to read", |it| offload(it).misses),
    ("expert_read_bytes", "Bytes of experts read from the checkpoint", |it| offload(it).bytes_read),
    ("prompt_tokens", "Prompt tokens, cached ones included", |it| it.prompt_tokens),
    ("generated_tokens", "Tokens generated", |it| it.generated_tokens),
    ("draft_tokens", "Drafted tokens that were verified", |it| it.draft_tokens),
    ("accepted_draft_tokens", "Those of them that became generated tokens", |it| it.accepted_draft_tokens),
    ("cached_tokens", "Prompt tokens served by the prefix cache", |it| it.cached_tokens),
    ("disk_cached_tokens", "Those of them that came from the disk cache", |it| it.restored_tokens),
    ("trimmed_tokens", "Tokens dropped to keep a cache under its cap", |it| it.trimmed_tokens),
    ("encoder_inputs", "Texts embedded, and documents ranked", |it| it.encoder_inputs),
    ("encoder_batches", "The batches that they were packed into", |it| it.encoder_batches),
    ("preemptions", "Sequences preempted", |it| it.preemptions),
];

fn offload(stats: &Stats) -> OffloadUse {
    stats.memory.offload.unwrap_or_default()
}

/// The name and help of each of the totals, in their order.
pub(crate) fn descriptions() -> impl Iterator<Item = (&'static str, &'static str)> {
    COUNTERS.iter().map(|&(name, help, _)| (name, help))
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Totals(pub [u64; COUNTERS.len()]);

impl AddAssign<Stats> for Totals {
    fn add_assign(&mut self, stats: Stats) {
        self.0.iter_mut().zip(COUNTERS).for_each(|(total, (_, _, read))| *total += read(&stats));
    }
}
