//! MLX's arrays and stock ops, behind a safe interface.
//!
//! Ops return plain arrays, so that model code reads like the mathematics. An MLX exception unwinds as a Rust panic
//! does, up to the nearest [`catch`].

mod array;
mod bridge;
pub mod cuda;
pub mod device;
mod dtype;
mod error;
mod fusion;
mod graph;
mod host;
mod microscaled;
mod ops;

pub use array::Array;
pub use dtype::{Dtype, Element};
pub use error::{Error, catch, raise};
pub use fusion::{fused, fusing};
pub use graph::{Node, evaluate, pending_nodes, start};
pub use host::write_regions;
pub use microscaled::Microscaled;
pub use ops::{Mask, Quantized};
