//! From a checkpoint's files to arrays.
//!
//! Bytes go straight from the file into their final array, joined, stacked, converted or quantised on the way, so
//! loading builds no graph and holds no second copy. A tensor that nothing asks for is never read.

mod checkpoint;
mod cursor;
mod layout;
mod loader;
mod quantize;
mod shard;
mod source;
mod tensor;

pub use checkpoint::{Checkpoint, Header, shard_names};
pub(crate) use cursor::Weights;
pub(crate) use layout::Layout;
pub use loader::Footprint;
pub(crate) use loader::{Loader, Precision};
pub(crate) use shard::FileChanged;
pub(crate) use source::Rows;
