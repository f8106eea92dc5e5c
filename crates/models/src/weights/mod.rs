//! From a checkpoint's files to arrays.
//!
//! Bytes go straight from the file into their final array, joined, stacked, converted or quantised on the way, so
//! loading builds no graph and holds no second copy. A tensor that nothing asks for is never read.

mod beside;
mod checkpoint;
mod cursor;
mod describe;
mod detect;
mod digest;
mod export;
mod footprint;
mod formats;
mod gguf;
mod layout;
mod loader;
mod lora;
mod offload;
mod options;
mod quantize;
mod read;
mod rewrite;
mod scheme;
mod search;
mod shard;
mod source;
mod tensor;

pub use checkpoint::{Checkpoint, Header, shard_names};
pub(crate) use cursor::Weights;
pub use export::Export;
pub use footprint::Footprint;
pub(crate) use layout::Layout;
pub(crate) use loader::Loader;
pub use lora::Adapter;
pub(crate) use lora::ExpertShape;
pub use offload::ExpertOffload;
pub use options::LoadOptions;
pub(crate) use options::Precision;
pub(crate) use shard::FileChanged;
pub(crate) use source::Rows;
