//! `tailrace inspect`.

use anyhow::{Result, bail};
use bytesize::ByteSize;
use clap::Args;
use serde_json::json;
use tailrace_runner::MemoryPlan;
use tailrace_types::BLOCK_SIZE;

use crate::{
    model_tables::{ModelSettings, ModelTables},
    settings::{LogArgs, ModelArgs, SeveralArgs},
    survey::Survey,
};

/// The length that streams are counted at when none is given.
const USUAL_CONTEXT: usize = 4096;

#[derive(Args)]
pub struct Inspect {
    /// Tokens in each stream, for the total [default: 4096, or as many as fit]
    #[arg(long, value_name = "TOKENS")]
    context: Option<usize>,
    /// Streams at once, for the total
    #[arg(long, value_name = "N", default_value_t = 1)]
    streams: usize,
    /// Print one JSON object, with sizes in bytes
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    _several: SeveralArgs,
    #[command(flatten)]
    logging: LogArgs,
}

impl Inspect {
    /// Prints the plan even when it does not fit, and then fails.
    pub fn run(mut self, tables: &ModelTables) -> Result<()> {
        self.logging.start();
        let mut models = tables.models()?;
        if models.len() > 1 {
            return self.print_shares(&models);
        }
        let checkpoint = models[0].model.describe()?;
        if models[0].model.encoder_task(&checkpoint)?.is_some() {
            return self.print_shares(&models);
        }
        self.model = models.remove(0).model;
        let settings = self.model.runner_settings()?;
        let plan = MemoryPlan::new(&checkpoint, &settings)?;
        let verdict = plan.check(&settings);
        let longest = plan.longest_sequence().min(self.model.max_model_len.unwrap_or(usize::MAX));
        let context = self.context.unwrap_or(USUAL_CONTEXT.min(longest));
        let held = self.model.max_kv_size.map_or(context, |cap| cap.min(context));
        let stream_bytes = plan.demand.sequence_bytes(held.min(u32::MAX as usize));
        let state = self.streams.saturating_mul(stream_bytes).min(usize::MAX / 2);
        let spec = plan.demand.spec;
        let token_bytes = (spec.full_block_bytes + spec.sliding_block_bytes) / BLOCK_SIZE;
        let pool = plan.pool_size();
        let footprint = &plan.footprint;
        let total = plan.total(state);
        let streams = plan.streams(held);
        let limit_needed = plan.limit_for(self.streams, held);
        let arena = footprint.weights(plan.expert_slots) - footprint.resident;
        let drafter = plan.drafter;
        let slots = plan.expert_slots.unwrap_or(footprint.experts);
        let skipped: usize = footprint.skipped.iter().map(|(_, bytes)| bytes).sum();
        if self.json {
            let report = json!({
                "model": self.model.model, "dtype": plan.dtype.to_string(), "fits": verdict.is_ok(), "limit": plan.limit,
                "weights": plan.weights(), "resident_weights": footprint.resident, "vision_weights": footprint.tower,
                "expert_arena": arena, "experts": footprint.experts, "expert_slots": slots,
                "drafter": drafter.kind.label(), "drafter_weights": drafter.weights,
                "skipped_bytes": skipped, "skipped_tensors": footprint.skipped.iter().map(|it| &it.0).collect::<Vec<_>>(),
                "state_per_token": token_bytes, "state_per_stream": spec.recurrent_bytes,
                "scratch": plan.scratch, "program": plan.program, "state_budget": plan.kv_cache_budget(),
                "model_context": plan.demand.context_length, "longest_context": longest,
                "context": context, "streams": self.streams, "streams_that_fit": streams, "state": state, "total": total,
                "block_size": BLOCK_SIZE, "full_blocks": pool.full_blocks, "sliding_blocks": pool.sliding_blocks,
                "recurrent_slots": pool.recurrent_slots, "encoding_budget": pool.encoding_bytes,
                "max_sequences": plan.demand.max_sequences, "limit_needed": limit_needed,
            });
            println!("{report:#}");
            return verdict;
        }
        let offloaded = if plan.expert_slots.is_some() { "; the rest are offloaded" } else { "" };
        let per_token = format!("{} a token and {} a stream", size(token_bytes), size(spec.recurrent_bytes));
        let window = match spec.sliding_block_bytes / BLOCK_SIZE {
            0 => String::new(),
            bytes => format!("; {} of a token's is freed behind the window", size(bytes)),
        };
        println!("{} in {}", self.model.model, plan.dtype);
        for (name, bytes, remark) in [
            ("resident weights", footprint.resident, format!("{} of them for the vision tower", size(footprint.tower))),
            ("expert arena", arena, format!("{slots} of {} experts a layer{offloaded}", footprint.experts)),
            (
                "drafter",
                drafter.weights,
                format!(
                    "{}, with {} of each token's KV cache",
                    drafter.kind.label(),
                    size(drafter.block_bytes / BLOCK_SIZE)
                ),
            ),
            (
                "scratch",
                plan.scratch,
                format!(
                    "for steps of {} tokens and {} sequences",
                    settings.prefill_chunk_size, plan.demand.max_sequences
                ),
            ),
            ("program", plan.program, String::new()),
            ("KV cache", state, format!("{} x {context} tokens, at {per_token}{window}", self.streams)),
            ("total", total, format!("of a limit of {}", size(plan.limit))),
            ("skipped", skipped, format!("in {} tensors that are never read", footprint.skipped.len())),
        ] {
            println!("  {name:<18}{:>11}  {remark}", size(bytes));
        }
        if verdict.is_ok() {
            let most = plan.demand.context_length;
            println!(
                "One stream can reach {longest} of the model's {most} tokens; {streams} of {context} can run at once."
            );
        }
        if let Some(limit) = limit_needed.filter(|_| streams < self.streams) {
            let slots = plan.expert_slots.map_or(String::new(), |slots| format!(" --expert-slots {slots}"));
            println!("{} x {context} tokens would need --memory-limit {}MiB{slots}.", self.streams, limit >> 20);
        }
        verdict
    }

    fn print_shares(&self, models: &[ModelSettings]) -> Result<()> {
        let checkpoints = models.iter().map(|model| model.model.describe()).collect();
        let survey = Survey::new(&self.model, models, checkpoints)?;
        let rows: Vec<_> = models.iter().map(ModelSettings::name).zip(&survey.allotments).collect();
        if self.json {
            let models = rows.iter().map(|(name, allotment)| match allotment {
                Ok(it) => json!({
                    "name": name, "fits": true, "kind": it.kind(), "share": it.share,
                    "weights": it.details.weight_bytes, "longest_context": it.details.max_model_len,
                }),
                Err(error) => json!({"name": name, "fits": false, "error": format!("{error:#}")}),
            });
            let models: Vec<_> = models.collect();
            println!("{:#}", json!({"limit": survey.limit.limit, "room": survey.limit.room(), "models": models}));
        } else {
            for (name, allotment) in &rows {
                match allotment {
                    Ok(allotment) => println!("{name} gets {}", allotment.summary()),
                    Err(error) => println!("{name} cannot be served: {error:#}"),
                }
            }
            println!("In all, {}.", survey.verdict());
        }
        match rows.iter().find(|(_, allotment)| allotment.is_err()) {
            Some((name, _)) => bail!("{name} cannot be served"),
            None => Ok(()),
        }
    }
}

fn size(bytes: usize) -> String {
    ByteSize(bytes as u64).to_string()
}
