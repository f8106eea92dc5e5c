//! Runs the scheduler's plans on a model: it keeps each sequence's KV cache, packs batches and samples tokens.

mod forward;
mod load;
mod logprobs;
mod memory;
mod output;
mod runner;
mod sampling;
mod settings;
mod single_sequence;

pub use memory::MemoryPlan;
pub use runner::ModelRunner;
pub use settings::Settings;
pub use single_sequence::SingleSequence;
