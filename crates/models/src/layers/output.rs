//! The ends of a block: the norm before it, and the projection that joins the residual stream.

use tailrace_ops::{AroundNorm, Fused, HiddenStates, Linear, Norm, Ops};

/// A block's last matmul.
pub(crate) struct Output {
    pub linear: Linear,
    pub scale: f32,
    /// Applied before the residual is added.
    pub norm: Option<Norm>,
}

impl Output {
    pub fn add_to(&self, ops: &Ops, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        self.apply(ops, x, Some(residual))
    }

    pub fn apply(&self, ops: &Ops, x: &HiddenStates, residual: Option<&HiddenStates>) -> HiddenStates {
        let scaled = Fused { scale: self.scale, ..Fused::default() };
        match &self.norm {
            None => ops.linear(x, &self.linear, Fused { residual, ..scaled }),
            Some(norm) => {
                ops.norm(&ops.linear(x, &self.linear, scaled), norm, AroundNorm { residual, ..Default::default() })
            }
        }
    }
}

pub(crate) fn normed(norm: &Norm) -> Fused<'_> {
    Fused { norm: Some(norm), ..Fused::default() }
}
