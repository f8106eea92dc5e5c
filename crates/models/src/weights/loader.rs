//! One pass over a checkpoint: it makes the arrays, and keeps count of what was used.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    rc::Rc,
};

use anyhow::{Context, Result};
use tailrace_mlx::{Array, Dtype};
use tailrace_ops::{BlockFormat, Matrix, Ops};
use tailrace_types::AdapterId;

use super::{
    Checkpoint, ExpertOffload, Footprint, Layout, LoadOptions, Precision, Rows, export::ExpertStack,
    scheme::QuantScheme, tensor::Tensor,
};

/// Endings of tensors that no family needs: rotary tables, stored shapes, and the scales for quantising activations
/// or the KV cache.
const NEVER_NEEDED: [&str; 14] = [
    "rotary_emb.inv_freq",
    "rope_freqs.weight",
    "rope_factors_long.weight",
    "rope_factors_short.weight",
    "position_ids",
    "weight_shape",
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
];

pub struct Loader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub ops: &'a Ops,
    pub options: &'a LoadOptions,
    /// A dry run checks names and shapes and adds up sizes, but reads no weights and allocates none.
    pub is_dry_run: bool,
    pub footprint: RefCell<Footprint>,
    pub offload: Rc<ExpertOffload>,
    /// By module, every matrix or stack of matrices that a family has looked up.
    pub(super) modules: RefCell<BTreeMap<String, Found>>,
    /// Collected for an export only.
    pub(super) expert_stacks: RefCell<Option<Vec<ExpertStack>>>,
    /// The modules of each adapter that a matmul has taken.
    pub(super) adapted: RefCell<BTreeSet<(AdapterId, usize)>>,
    /// And the layers whose experts have taken its modules.
    pub(super) adapted_layers: RefCell<BTreeSet<(AdapterId, usize)>>,
    pub(super) used: RefCell<BTreeSet<String>>,
    ignored: RefCell<Vec<String>>,
}

pub(super) struct Found {
    pub rows: Rows,
    pub precision: Precision,
}

impl<'a> Loader<'a> {
    pub fn new(checkpoint: &'a Checkpoint, ops: &'a Ops, options: &'a LoadOptions, is_dry_run: bool) -> Self {
        Self {
            checkpoint,
            ops,
            options,
            is_dry_run,
            footprint: RefCell::default(),
            offload: Rc::default(),
            modules: RefCell::default(),
            expert_stacks: RefCell::default(),
            adapted: RefCell::default(),
            adapted_layers: RefCell::default(),
            used: RefCell::default(),
            ignored: RefCell::default(),
        }
    }

    pub fn finish(self) -> Footprint {
        let mut footprint = self.footprint.take();
        let used = self.used.take();
        let ignored = self.ignored.take();
        for (name, tensor) in self.checkpoint.tensors.iter().flatten().filter(|(name, _)| !used.contains(*name)) {
            footprint.skipped.push((name.clone(), tensor.bytes.len()));
            if !ignored.iter().any(|it| name.starts_with(it)) && !NEVER_NEEDED.iter().any(|it| name.ends_with(it)) {
                footprint.unexplained.push(name.clone());
            }
        }
        footprint
    }

    pub fn is_random(&self) -> bool {
        self.checkpoint.tensors.is_none()
    }

    pub(super) fn find(&self, name: &str) -> Option<&'a Tensor> {
        self.checkpoint.tensors.as_ref()?.get(name)
    }

    pub(super) fn has_prefix(&self, prefix: &str) -> bool {
        let next = self.checkpoint.tensors.as_ref().and_then(|tensors| tensors.range(prefix.to_string()..).next());
        next.is_some_and(|(name, _)| name.starts_with(prefix))
    }

    pub(super) fn claim(&self, name: &str) -> Result<&'a Tensor> {
        self.used.borrow_mut().insert(name.into());
        self.find(name).with_context(|| format!("the checkpoint has no tensor {name}"))
    }

    pub(super) fn ignore(&self, prefix: String) {
        self.used.borrow_mut().retain(|name| !name.starts_with(&prefix));
        self.ignored.borrow_mut().push(prefix);
    }

    /// The scheme of a float matrix with this many columns.
    pub(super) fn float_scheme(&self, columns: usize, precision: Precision) -> QuantScheme {
        let scales = self.ops.dtype();
        let group = [64, 32].into_iter().find(|&group| columns.is_multiple_of(group));
        match (self.options.quantize.zip(group), precision) {
            (Some((bits, group)), Precision::Any) => QuantScheme::Affine { bits, group, scales },
            (Some((_, group)), Precision::AtLeast8Bits) => QuantScheme::Affine { bits: 8, group, scales },
            _ => QuantScheme::Dense,
        }
    }

    pub(super) fn reads(&self, format: BlockFormat, columns: usize) -> bool {
        !self.options.widens_blocks && self.ops.reads(format, columns)
    }

    pub fn vector(&self, values: &[f32], shape: &[usize], dtype: Dtype) -> Array {
        self.footprint.borrow_mut().resident += values.len() * dtype.size();
        if self.is_dry_run { Array::zeros(shape, dtype) } else { self.ops.upload_as(values, shape, dtype) }
    }

    /// Loads matrices that stay resident: side-by-side parts of a lone matrix, or of a stack.
    pub fn matrices(&self, members: Vec<Vec<Rows>>, stacked: bool) -> Result<Vec<Matrix>> {
        let count = members.len();
        let layouts = Layout::split(members)?;
        self.footprint.borrow_mut().resident += count * self.member_bytes(&layouts);
        self.load(&layouts, stacked.then_some(count), count)
    }

    /// The layouts of a layer's routed experts: the parts of gate and up, then down.
    pub fn expert_layouts(&self, gate_up: Vec<Vec<Rows>>, down: Vec<Vec<Rows>>, top_k: usize) -> Result<Vec<Layout>> {
        let mut footprint = self.footprint.borrow_mut();
        footprint.experts = down.len();
        footprint.experts_per_token = top_k;
        let layouts: Vec<Layout> = Layout::split(gate_up)?.into_iter().chain(Layout::split(down)?).collect();
        footprint.expert_slot += self.member_bytes(&layouts);
        // Each of a token's experts holds the input and output of its down projection. The gate is never stored.
        let widths = layouts.last().map_or(0, |down| down.columns() + down.rows());
        footprint.widest_matmul = footprint.widest_matmul.max(top_k * widths);
        Ok(layouts)
    }

    /// The layout of a bias of one row for each expert, which is offloaded with its expert.
    pub fn expert_bias_layouts(&self, biases: Vec<Rows>) -> Result<Vec<Layout>> {
        let layouts = Layout::split(biases.into_iter().map(|rows| vec![rows]).collect())?;
        self.footprint.borrow_mut().expert_slot += self.member_bytes(&layouts);
        Ok(layouts)
    }

    /// Allocates a matrix for each layout, and reads the first `filled` members in.
    pub fn load(&self, layouts: &[Layout], slots: Option<usize>, filled: usize) -> Result<Vec<Matrix>> {
        // MLX allocates nothing for an array that is never evaluated.
        let new = |shape: &[usize], dtype| {
            if self.is_dry_run { Array::zeros(shape, dtype) } else { self.ops.zeros(shape, dtype) }
        };
        let matrices: Vec<Matrix> =
            layouts.iter().map(|layout| layout.allocate(slots, self.ops.dtype(), new)).collect();
        if !self.is_dry_run {
            let placements: Vec<_> = (0..filled).map(|member| (member, member)).collect();
            Layout::fill(
                self.ops,
                &layouts.iter().zip(&matrices).collect::<Vec<_>>(),
                &placements,
                self.options.meanwhile,
            )?;
        }
        Ok(matrices)
    }

    fn member_bytes(&self, layouts: &[Layout]) -> usize {
        layouts.iter().map(|layout| layout.member_bytes(self.ops.dtype())).sum()
    }
}
