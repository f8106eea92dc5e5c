//! LoRA adapters: their weights in a [`crate::Linear`], and which rows of a step use which.

use std::ops::Range;

use tailrace_mlx::Array;
use tailrace_types::AdapterId;

use crate::{BatchSequence, HiddenStates, Matrix};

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

impl Lora {
    /// Those of a matmul's adapters that some rows of `x` use, with those rows.
    pub(crate) fn used<'a>(all: &'a [Self], x: &'a HiddenStates) -> Vec<(&'a Self, &'a [usize])> {
        if all.is_empty() {
            return Vec::new();
        }
        let groups = x.adapters.as_ref().expect("a matmul has adapters, but its input's rows belong to no batch");
        let used = groups.0.iter().filter(|(_, rows)| !rows.is_empty());
        used.filter_map(|(adapter, rows)| Some((all.iter().find(|it| it.adapter == *adapter)?, &rows[..]))).collect()
    }

    /// Against a stack of `count` matrices.
    pub(crate) fn check(&self, [count, outputs, inputs]: [usize; 3]) {
        let fits = |span: &LoraSpan| {
            span.up.as_ref().is_none_or(|up| {
                let ranks = up.dim(-2);
                up.size() == count * ranks * span.outputs.len() && span.first_rank + ranks <= self.down.rows()
            })
        };
        let end =
            self.spans.iter().try_fold(0, |end, it| (it.outputs.start == end && fits(it)).then_some(it.outputs.end));
        assert!(
            [self.down.count(), self.down.columns()] == [count, inputs]
                && end == Some(outputs)
                && self.scale.iter().chain(&self.bias).all(|vector| vector.size() == outputs),
            "{self:?} does not fit {count} matrices of {outputs} by {inputs}"
        );
    }
}
