//! The start of a tower: from patches of pixels to hidden states.

use tailrace_ops::{AroundNorm, Fused, HiddenStates, Linear, Norm, Ops};

use super::patches::PositionTable;

pub trait Stem {
    /// `places` has each patch's row and column in a `grid` of rows and columns.
    fn embed(&self, ops: &Ops, pixels: &HiddenStates, places: &[[usize; 2]], grid: [usize; 2]) -> HiddenStates;
}

pub struct PatchEmbedding {
    pub linear: Linear,
    pub positions: Option<PositionTable>,
    pub norm: Option<Norm>,
}

impl Stem for PatchEmbedding {
    fn embed(&self, ops: &Ops, pixels: &HiddenStates, places: &[[usize; 2]], grid: [usize; 2]) -> HiddenStates {
        let positions = self.positions.as_ref().map(|table| upload(ops, &table.at(places, grid), places.len()));
        let x = ops.linear(pixels, &self.linear, Fused { residual: positions.as_ref(), ..Fused::default() });
        self.norm.as_ref().map_or(x.clone(), |norm| ops.norm(&x, norm, AroundNorm::default()))
    }
}

pub fn upload(ops: &Ops, values: &[f32], rows: usize) -> HiddenStates {
    HiddenStates::new(ops.upload_as(values, &[rows, values.len() / rows], ops.activation_dtype()))
}
