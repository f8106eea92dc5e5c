//! Runs the scheduler's plans on a model: it keeps the pool of KV blocks, packs batches and samples tokens.

mod actions;
mod drafting;
mod encoder;
mod forward;
mod load;
mod logprobs;
mod machine;
mod memory;
mod output;
mod pool;
mod positions;
mod runner;
mod sampling;
mod settings;
mod shares;
mod single_sequence;
mod tally;
mod warm_up;

pub use drafting::{DrafterKind, DrafterPlan, Speculation};
pub use encoder::{EncoderModel, EncoderPlan};
pub use load::release_memory;
pub use memory::MemoryPlan;
pub use pool::Demand;
pub use runner::ModelRunner;
pub use settings::Settings;
pub use shares::{Need, SharedLimit};
pub use single_sequence::SingleSequence;
