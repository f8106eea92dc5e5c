//! LoRA adapters: their weights in a [`crate::Linear`], and which rows of a step use which.

use std::{
    cell::OnceCell,
    ops::{Deref, Range},
};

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

/// All the adapters of one matmul.
#[derive(Debug, Clone, Default)]
pub struct LoraSet {
    all: Vec<Lora>,
    /// Where CUDA's kernels find their weights. It is made once, rather than in every step.
    pub(crate) on_device: OnceCell<[Array; 2]>,
}

/// Which adapter each row of some hidden states uses.
#[derive(Debug)]
pub(crate) struct AdapterRows {
    /// The ascending rows that use each adapter. The other rows use the base model.
    pub groups: Vec<(AdapterId, Vec<usize>)>,
    /// Whether any row has left its place in the batch.
    pub is_selection: bool,
    /// The same for CUDA's kernels, and how mixed their tiles are.
    pub on_device: OnceCell<(Array, usize)>,
}

impl AdapterRows {
    pub fn of(sequences: &[BatchSequence]) -> Self {
        let mut groups: Vec<(AdapterId, Vec<usize>)> = Vec::new();
        for (adapter, rows) in sequences.iter().filter_map(|it| Some((it.adapter?, it.rows.clone()))) {
            match groups.iter_mut().find(|group| group.0 == adapter) {
                Some(group) => group.1.extend(rows),
                None => groups.push((adapter, rows.collect())),
            }
        }
        Self { groups, is_selection: false, on_device: OnceCell::new() }
    }

    /// After `select_rows`.
    pub fn select(&self, rows: &[usize]) -> Self {
        let among = |own: &[usize]| (0..rows.len()).filter(|&at| own.binary_search(&rows[at]).is_ok()).collect();
        Self {
            groups: self.groups.iter().map(|(adapter, own)| (*adapter, among(own))).collect(),
            is_selection: self.is_selection || !rows.iter().copied().eq(0..rows.len()),
            on_device: OnceCell::new(),
        }
    }
}

impl From<Vec<Lora>> for LoraSet {
    fn from(all: Vec<Lora>) -> Self {
        Self { all, on_device: OnceCell::new() }
    }
}

impl Deref for LoraSet {
    type Target = [Lora];

    fn deref(&self) -> &[Lora] {
        &self.all
    }
}

impl LoraSet {
    /// Those that some rows of `x` use, with those rows.
    pub(crate) fn used<'a>(&'a self, x: &'a HiddenStates) -> Vec<(&'a Lora, &'a [usize])> {
        if self.is_empty() {
            return Vec::new();
        }
        let rows = x.adapters.as_ref().expect("a matmul has adapters, but its input's rows belong to no batch");
        let used = rows.groups.iter().filter(|(_, rows)| !rows.is_empty());
        used.filter_map(|(adapter, rows)| Some((self.iter().find(|it| it.adapter == *adapter)?, &rows[..]))).collect()
    }

    /// Checks them all if `x` uses any adapter, since a CUDA graph may then be replayed for any other.
    pub(crate) fn check(&self, x: &HiddenStates, shape: [usize; 3]) {
        if x.adapters.as_ref().is_some_and(|rows| !rows.groups.is_empty()) {
            self.iter().for_each(|lora| lora.check(shape));
        }
    }
}

impl Lora {
    pub(crate) fn arrays(&self) -> impl Iterator<Item = &Array> {
        let ups = self.spans.iter().flat_map(|span| &span.up);
        self.down.arrays().into_iter().chain(ups).chain(&self.scale).chain(&self.bias)
    }

    /// Against a stack of `count` matrices.
    fn check(&self, [count, outputs, inputs]: [usize; 3]) {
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
