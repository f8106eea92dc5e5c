//! The few coarse ops that models are written in.
//!
//! Each has a portable form made of stock MLX ops, which Metal runs and tests compare against, and tuned forms for the
//! CPU and CUDA behind the same signature. A model never names a device, a quantisation or a cache layout.

mod backend;
mod batch;
mod block_scaled;
mod cache;
mod checked;
mod cpu;
mod cuda;
mod drafts;
mod experts;
mod hidden_states;
mod lora;
mod mixers;
mod ops;
mod pooling;
mod portable;
mod router_tap;
mod sampling;
mod sequence;
mod sparse;
mod store;
mod streams;
mod trace;
mod uncommitted;
mod visibility;
mod weights;

pub use batch::{Batch, GraphKind, Token};
pub use block_scaled::{BlockFormat, BlockScaled};
pub use cache::{Exported, KvCache, KvFormat, LayerCacheSpec};
pub use cuda::driver::{NoGpu, gpu_is_integrated};
pub use experts::{Experts, Groups, Router, Routing, Scoring, Waves};
pub use hidden_states::HiddenStates;
pub use lora::{Lora, LoraSet, LoraSpan};
pub use mixers::{
    Attention, CachelessAttention, Conv, GatedDelta, ImageMask, Projections, QueryScaling, Rope, SelectiveScan, Ssm,
};
pub use ops::{Form, Ops};
pub use router_tap::RouterTap;
pub use sampling::{LogitAdjustment, NO_TOKEN, SamplingParams, gumbel};
pub use sequence::BatchSequence;
pub use sparse::Indexer;
pub use store::Download;
pub use streams::Streams;
pub use tailrace_kernels::default_threads;
pub use trace::HostTimes;
pub use uncommitted::Uncommitted;
pub use weights::{Activation, AroundNorm, Fused, Linear, Matrix, Norm, Pointwise, Storage};
