//! The plain data that the other crates exchange. Nothing here touches a clock, a socket or an array.

mod event;
mod model;
mod plan;
mod request;

pub use event::{EngineError, Event, FinishReason, Logprobs, Overflow, Sampled, Usage};
pub use model::{ModelInfo, StateSpec, recent_tile_bytes};
pub use plan::{Action, Chunk, Input, Plan, StateId};
pub use request::{Constraint, Prompt, Request, Sampling, Tile, TileKey};

/// An index into the model's vocabulary.
pub type TokenId = u32;
