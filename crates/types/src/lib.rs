//! The plain data that the other crates exchange. Nothing here touches a clock, a socket or an array.

mod encoder;
mod event;
mod model;
mod plan;
mod request;

pub use encoder::{EncoderInfo, EncoderInput, EncoderTask, normalize};
pub use event::{CacheMiss, EngineError, Event, FinishReason, Logprobs, MissReason, Overflow, Sampled, Usage};
pub use model::{KvCacheSpec, ModelInfo, PoolSize, logit_rows, open_tile_bytes, recent_tile_bytes};
pub use plan::{
    Action, BLOCK_SIZE, BlockId, BlockTables, Chunk, Input, LayerGroup, NO_BLOCK, Plan, SequenceId, SlotId, StepOutput,
    Trim, Unit,
};
pub use request::{AdapterId, Constraint, Drafter, Prompt, Request, Sampling, Tile, TileKey};

/// An index into the model's vocabulary.
pub type TokenId = u32;
