//! The tuned CPU forms of the fused ops, on plain slices.
//!
//! Activations are f32. Weights are read where they lie, in MLX's layouts. Every kernel is a method of [`Cpu`], has
//! finished when it returns, and panics if its arguments disagree in size.

#![allow(unsafe_code)]

mod attention;
mod cacheless;
mod cores;
mod cpu;
mod experts;
mod factors;
mod floats;
mod interleave;
mod linear;
mod lora;
mod matrix;
mod memory;
mod norm;
mod panel;
mod pointwise;
mod pool;
mod quantized;
mod recurrent;
mod route;
mod rows;
mod sample;
mod scratch;
mod simd;
mod streams;

pub use attention::{Attention, Cache, Entries, Indexer, Projections, Rope, Selection, Sequence};
pub use cacheless::CachelessAttention;
pub use cores::default_threads;
pub use cpu::Cpu;
pub use experts::{ExpertResults, Experts};
pub use factors::Factors;
pub use floats::{Floats, FloatsMut};
pub use interleave::Pieces;
pub use linear::{Activation, Linear};
pub use lora::{Deltas, Lora, LoraSpan};
pub use matrix::Matrix;
pub use memory::{clear, keep_small_pages, offer_huge_pages};
pub use norm::{AroundNorm, Norm};
pub use pointwise::Pointwise;
pub use quantized::{CodeKind, Quantized};
pub use recurrent::{Conv, GatedDelta, RecurrentState, SelectiveScan, Ssm};
pub use route::{Groups, Router, Scoring};
pub use rows::Rows;
pub use sample::{LogitAdjustment, SamplingParams};
