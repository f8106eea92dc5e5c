//! One transformer layer: a token mixer, then a feed-forward block.

use tailrace_ops::{HiddenStates, LayerCacheSpec};

use super::ForwardContext;

/// The token mixer of a layer: attention, or a recurrent block.
pub(crate) trait Mixer {
    /// `None` if it caches nothing of its own.
    fn cache_spec(&self) -> Option<LayerCacheSpec>;

    /// For a mixer that takes several consecutive layers of the KV cache.
    fn cache_specs(&self) -> Vec<LayerCacheSpec> {
        self.cache_spec().into_iter().collect()
    }

    /// `x` plus the block's output.
    fn mix(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates;
}

/// The feed-forward block of a layer, which treats each token separately.
pub(crate) trait FeedForward {
    /// `residual` plus the block's output for `x`.
    fn add_to(&self, context: &ForwardContext, x: &HiddenStates, residual: &HiddenStates) -> HiddenStates;
}

/// Stands for the block that a layer lacks.
pub(crate) struct Identity;

impl Mixer for Identity {
    fn cache_spec(&self) -> Option<LayerCacheSpec> {
        None
    }

    fn mix(&self, _: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        x.clone()
    }
}

impl FeedForward for Identity {
    fn add_to(&self, _: &ForwardContext, _: &HiddenStates, residual: &HiddenStates) -> HiddenStates {
        residual.clone()
    }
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

    /// Every token goes through the mixer, to fill the KV cache. Only the context's `logit_rows` go further.
    pub fn apply(&self, context: &mut ForwardContext, x: &HiddenStates) -> HiddenStates {
        let mixed = self.mixer.mix(context, x);
        let mixed = context.narrowed(&mixed);
        match (mixed.count(), self.parallel) {
            (0, _) => mixed,
            (_, true) => self.feed_forward.add_to(context, &context.narrowed(x), &mixed),
            (_, false) => self.feed_forward.add_to(context, &mixed, &mixed),
        }
    }
}
