//! The end of a tower: from the patches of each square to one feature of the text model.

use tailrace_mlx::{Array, Dtype};
use tailrace_ops::{Activation, AroundNorm, Fused, HiddenStates, Linear, Norm, Ops};

pub trait Merge {
    /// Each `count` consecutive rows of `x` become one feature.
    fn merge(&self, ops: &Ops, x: &HiddenStates, count: usize) -> HiddenStates;
}

pub struct Merger {
    pub norm_before: Option<Norm>,
    pub join: Join,
    pub norm_after: Option<Norm>,
    pub projector: Vec<(Linear, Option<Activation>)>,
}

pub enum Join {
    EndToEnd,
    /// Interleaved channel by channel.
    ByChannel,
    Mean,
}

impl Merger {
    /// A norm over each patch, then the projector over patches laid end to end.
    pub fn new(norm: Norm, projector: Vec<(Linear, Option<Activation>)>) -> Self {
        Self { norm_before: Some(norm), join: Join::EndToEnd, norm_after: None, projector }
    }
}

impl Merge for Merger {
    fn merge(&self, ops: &Ops, x: &HiddenStates, count: usize) -> HiddenStates {
        let normed = |x: HiddenStates, norm: &Option<Norm>| {
            norm.as_ref().map_or(x.clone(), |norm| ops.norm(&x, norm, AroundNorm::default()))
        };
        let patches = normed(x.clone(), &self.norm_before).to_array();
        let features = x.count() / count;
        let joined = match self.join {
            Join::EndToEnd => patches.reshape(&[features, count * x.width()]),
            Join::ByChannel => patches
                .reshape(&[features, count, x.width()])
                .transpose(&[0, 2, 1])
                .reshape(&[features, count * x.width()]),
            Join::Mean => mean(&patches, count).cast(x.dtype()),
        };
        self.projector.iter().fold(normed(HiddenStates::new(joined), &self.norm_after), |x, (linear, activation)| {
            ops.linear(&x, linear, Fused { activation: *activation, ..Fused::default() })
        })
    }
}

/// Of each `count` consecutive rows, in f32.
pub fn mean(x: &Array, count: usize) -> Array {
    let shape = [x.dim(0) / count, x.dim(1)];
    x.cast(Dtype::F32).reshape(&[shape[0], count, shape[1]]).sum(1).reshape(&shape).scaled((count as f32).recip())
}
