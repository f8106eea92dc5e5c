//! Which entries of the KV cache a query attends to. Every form follows this definition.

use std::ops::Range;

use crate::{Attention, BatchSequence, ImageMask};

/// The fields of [`Attention`] that decide it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Visibility {
    pub causal: bool,
    pub window: Option<usize>,
    pub chunked: bool,
    pub images: ImageMask,
}

impl Attention {
    pub(crate) fn visibility(&self) -> Visibility {
        Visibility { causal: self.causal, window: self.window, chunked: self.chunked, images: self.images }
    }

    /// The entries that the query at entry `own` attends to, in a KV cache of `len` entries that includes this step's.
    ///
    /// It sees those less than `window` away from its own, on both sides, or if it is causal, only up to its own.
    pub fn visible(&self, own: usize, len: usize) -> Range<usize> {
        self.visibility().of_text(own, len)
    }
}

impl Visibility {
    /// For the sequence's token `offset` of this step. Neither end ever falls from one token to the next.
    pub fn of_token(&self, sequence: &BatchSequence, offset: usize) -> Range<usize> {
        let own = sequence.kv_len + offset;
        let text = self.of_text(own, sequence.end());
        match (self.images, sequence.images.iter().find(|image| image.contains(&own))) {
            (ImageMask::Causal, _) | (_, None) => text,
            (ImageMask::Ahead, Some(image)) => text.start..image.end,
            (ImageMask::Whole, Some(image)) => text.start.min(image.start)..image.end,
        }
    }

    fn of_text(&self, own: usize, len: usize) -> Range<usize> {
        let window = self.window.unwrap_or(len);
        if self.chunked {
            return own - own % window..own + 1;
        }
        (own + 1).saturating_sub(window)..if self.causal { own + 1 } else { len.min(own.saturating_add(window)) }
    }
}
