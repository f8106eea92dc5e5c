//! LoRA adapters: their weights in a [`crate::Linear`], and which rows of a step use which.

use std::ops::Range;

use tailrace_mlx::Array;
use tailrace_types::AdapterId;

use crate::{BatchSequence, HiddenStates, Linear, Matrix};

/// One adapter's change to a matmul, whose result becomes `scale * (W x + b) + up(down(x)) + bias`.
#[derive(Debug, Clone)]
pub struct Lora {
    pub adapter: AdapterId,
    /// The A matrices of all the joined modules, one below another. It is dense.
    pub down: Matrix,
    /// In order. Together they cover the outputs.
    pub spans: Vec<LoraSpan>,
    /// Both are vectors over the outputs. DoRA has a scale.
    pub scale: Option<Array>,
    pub bias: Option<Array>,
}

/// Outputs that belong to one module.
#[derive(Debug, Clone)]
pub struct LoraSpan {
    pub outputs: Range<usize>,
    /// Where the module's A starts in [`Lora::down`].
    pub first_rank: usize,
    /// `[rank, outputs]`: its B, transposed and scaled. Absent where the adapter leaves the weights alone.
    pub up: Option<Array>,
}

/// The ascending rows that use each adapter. The other rows use the base model.
#[derive(Debug)]
pub(crate) struct AdapterRows(Vec<(AdapterId, Vec<usize>)>);

impl AdapterRows {
    pub fn of(sequences: &[BatchSequence]) -> Self {
        let mut groups: Vec<(AdapterId, Vec<usize>)> = Vec::new();
        for (adapter, rows) in sequences.iter().filter_map(|it| Some((it.adapter?, it.rows.clone()))) {
            match groups.iter_mut().find(|group| group.0 == adapter) {
                Some(group) => group.1.extend(rows),
                None => groups.push((adapter, rows.collect())),
            }
        }
        Self(groups)
    }

    /// After `select_rows`.
    pub fn select(&self, rows: &[usize]) -> Self {
        let among = |own: &[usize]| (0..rows.len()).filter(|&at| own.binary_search(&rows[at]).is_ok()).collect();
        Self(self.0.iter().map(|(adapter, own)| (*adapter, among(own))).collect())
    }
}

impl Linear {
    /// Its adapters that some rows of `x` use, with those rows.
    pub(crate) fn lora_for<'a>(&'a self, x: &'a HiddenStates) -> Vec<(&'a Lora, &'a [usize])> {
        if self.lora.is_empty() {
            return Vec::new();
        }
        let groups = x.adapters.as_ref().expect("linear: it has adapters, but the input's rows belong to no batch");
        let used = groups.0.iter().filter(|(_, rows)| !rows.is_empty());
        used.filter_map(|(adapter, rows)| Some((self.lora.iter().find(|it| it.adapter == *adapter)?, &rows[..])))
            .collect()
    }
}

impl Lora {
    pub(crate) fn check(&self, linear: &Linear) {
        let fits = |span: &LoraSpan| {
            let fits = |up: &Array| up.dim(1) == span.outputs.len() && span.first_rank + up.dim(0) <= self.down.rows();
            span.up.as_ref().is_none_or(fits)
        };
        let end =
            self.spans.iter().try_fold(0, |end, it| (it.outputs.start == end && fits(it)).then_some(it.outputs.end));
        let outputs = linear.outputs();
        assert!(
            self.down.columns() == linear.inputs()
                && end == Some(outputs)
                && self.scale.iter().chain(&self.bias).all(|vector| vector.size() == outputs),
            "linear: {self:?} does not fit {outputs} outputs"
        );
    }
}
