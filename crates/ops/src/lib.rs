//! The few coarse ops that models are written in.
//!
//! Each has a portable form made of stock MLX ops, which Metal runs and tests compare against, and tuned forms for the
//! CPU and CUDA behind the same signature. A model never names a device, a quantisation or a cache layout.

mod backend;
mod batch;
mod checked;
mod cpu;
mod cuda;
mod experts;
mod mixers;
mod ops;
mod portable;
mod router_tap;
mod sampling;
mod tokens;
mod trace;
mod weights;

pub use backend::Download;
pub use batch::{Batch, LayerState, Move, Sequence, Token};
pub use experts::{Experts, Groups, Router, Routing, Scoring, Waves};
pub use mixers::{Attention, Conv, GatedDelta, Projections, QueryGrowth, Rope, Ssm};
pub use ops::{Form, Ops};
pub use router_tap::RouterTap;
pub use sampling::{Adjustment, Choice, NO_TOKEN, gumbel};
pub use tokens::Tokens;
pub use trace::HostTimes;
pub use weights::{Activation, AroundNorm, Fused, Linear, Matrix, Norm, Storage};
