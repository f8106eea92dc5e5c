//! One transformer layer: a token mixer, then a feed-forward block.

use tailrace_ops::{Batch, HiddenStates, LayerCacheSpec, Ops};

/// The token mixer of a layer: attention, or a recurrent block.
pub(crate) trait Mixer {
    fn cache_spec(&self) -> LayerCacheSpec;

    /// `x` plus the block's output.
    fn mix(&self, ops: &Ops, x: &HiddenStates, batch: &mut Batch<'_>, layer: usize) -> HiddenStates;
}

/// The feed-forward block of a layer, which treats each token separately.
pub(crate) trait FeedForward {
    /// `residual` plus the block's output for `x`.
    fn add_to(&self, ops: &Ops, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates;
}

pub(crate) struct Layer {
    pub mixer: Box<dyn Mixer>,
    pub feed_forward: Box<dyn FeedForward>,
    /// The mixer and the feed-forward both read the layer's input.
    pub parallel: bool,
}

impl Layer {
    pub fn new(mixer: impl Mixer + 'static, feed_forward: impl FeedForward + 'static) -> Self {
        Self { mixer: Box::new(mixer), feed_forward: Box::new(feed_forward), parallel: false }
    }

    /// Every token goes through the mixer, to fill the KV cache. Only `logit_rows` go further.
    pub fn apply(
        &self,
        ops: &Ops,
        x: &HiddenStates,
        batch: &mut Batch<'_>,
        index: usize,
        logit_rows: Option<&[usize]>,
    ) -> HiddenStates {
        let narrowed = |x: &HiddenStates| logit_rows.map_or_else(|| x.clone(), |rows| ops.select_rows(x, rows));
        let mixed = narrowed(&self.mixer.mix(ops, x, batch, index));
        match (mixed.count(), self.parallel) {
            (0, _) => mixed,
            (_, true) => self.feed_forward.add_to(ops, &narrowed(x), &mixed),
            (_, false) => self.feed_forward.add_to(ops, &mixed, &mixed),
        }
    }
}
