//! What a forward pass carries from layer to layer, besides the hidden states.

use std::collections::BTreeMap;

use tailrace_ops::{Batch, HiddenStates, Ops};

pub(crate) struct ForwardContext<'a, 'b> {
    pub ops: &'a Ops,
    pub batch: &'a mut Batch<'b>,
    /// The layer's place in the model.
    pub layer: usize,
    /// Its place in the KV cache, where only layers that cache something count.
    pub cache_layer: usize,
    /// In the last layer, the only rows that go on past the mixer.
    pub logit_rows: Option<&'a [usize]>,
    /// Each layer's own embedding of the tokens, side by side.
    pub per_layer_inputs: Option<HiddenStates>,
    /// By window, the keys and values that later layers attend to in place of their own.
    pub shared_kv: BTreeMap<Option<usize>, SharedKv>,
}

#[derive(Clone)]
pub(crate) struct SharedKv {
    pub cache_layer: usize,
    pub keys: HiddenStates,
    pub values: HiddenStates,
}

impl<'a, 'b> ForwardContext<'a, 'b> {
    pub fn new(ops: &'a Ops, batch: &'a mut Batch<'b>) -> Self {
        Self {
            ops,
            batch,
            layer: 0,
            cache_layer: 0,
            logit_rows: None,
            per_layer_inputs: None,
            shared_kv: BTreeMap::new(),
        }
    }

    /// The rows of `x` that go on past this layer's mixer.
    pub fn narrowed(&self, x: &HiddenStates) -> HiddenStates {
        self.logit_rows.map_or_else(|| x.clone(), |rows| self.ops.select_rows(x, rows))
    }
}
