//! Where one part of a batch writes and reads the KV cache. MLX has no paged attention, so there are three ways to read:
//!
//! - Consecutive blocks are one slice.
//! - Short sequences that decode together are gathered into one padded copy, so that the graph does not grow with them.
//! - A long sequence decodes by itself, over slices of its long runs, since a copy would triple its memory traffic.

use std::{cell::RefCell, collections::HashMap, ops::Range, rc::Rc};

use tailrace_mlx::{Array, Dtype, Mask};
use tailrace_types::LayerGroup;

use super::{
    arrays::indices,
    entries::{Source, Target},
    parts::Part,
};
use crate::{
    Attention, BatchSequence,
    cache::{KvLayer, runs_of},
    visibility::Visibility,
};

/// The most of one layer's keys and values that a sequence copies in order to share a part with others.
const MOST_GATHERED_BYTES: usize = 4 << 20;
/// A run of this size is worth the nodes of a slice of its own.
const LONG_RUN_BYTES: usize = MOST_GATHERED_BYTES / 4;

pub struct Paging {
    pub target: Target,
    /// Only a lone query has several, and then their order does not matter.
    pub sources: Vec<Source>,
    pub mask: Mask,
}

/// Layers of one shape share their indices and masks for the length of a step.
#[derive(Default)]
pub struct Pagings(RefCell<HashMap<Key, Rc<Paging>>>);

#[derive(PartialEq, Eq, Hash)]
struct Key {
    rows: Range<usize>,
    group: LayerGroup,
    kv_heads: usize,
    visibility: Visibility,
}

impl Pagings {
    pub fn get(&self, part: Part, spec: &Attention, layer: &KvLayer) -> Rc<Paging> {
        let key = Key { rows: part.rows(), group: layer.group, kv_heads: spec.kv_heads, visibility: spec.visibility() };
        self.0.borrow_mut().entry(key).or_insert_with(|| Rc::new(Paging::new(part, spec, layer))).clone()
    }

    pub fn clear(&self) {
        self.0.borrow_mut().clear();
    }
}

pub fn is_short(sequence: &BatchSequence, spec: &Attention, entry_bytes: usize) -> bool {
    visible(sequence, spec).len() * entry_bytes <= MOST_GATHERED_BYTES
}

/// The keys and values of one token.
pub fn entry_bytes(layer: &KvLayer) -> usize {
    layer.arrays().map(|array| array.dim(1) * array.dim(3) * array.dtype().size()).sum()
}

impl Paging {
    fn new(part: Part, spec: &Attention, layer: &KvLayer) -> Self {
        let runs = |sequence: &BatchSequence, entries| runs_of(sequence.tables.of(layer.group), entries);
        let written: Vec<_> = part.sequences.iter().flat_map(|it| runs(it, it.kv_len..it.end())).collect();
        let read: Vec<_> = part.sequences.iter().map(|it| runs(it, visible(it, spec))).collect();
        let like = layer.keys.arrays()[0];
        let sources = match &read[..] {
            [runs] if runs.len() == 1 => vec![Source::Slice(runs[0].clone())],
            [runs] if part.time() == 1 => {
                let is_long = |run: &Range<usize>| run.len() * entry_bytes(layer) >= LONG_RUN_BYTES;
                let (long, short): (Vec<_>, Vec<_>) = runs.iter().cloned().partition(is_long);
                let rest = (!short.is_empty()).then(|| Source::gathered(&[short], like));
                long.into_iter().map(Source::Slice).chain(rest).collect()
            }
            _ => vec![Source::gathered(&read, like)],
        };
        let mask = match (spec.causal, spec.window) {
            _ if part.time() == 1 => padding_mask(part, spec),
            _ if spec.chunked || !part.sequences[0].bidirectional(spec).is_empty() => {
                Mask::Allowed(window_mask(&part.sequences[0], spec))
            }
            (true, window) => Mask::Causal { window },
            (false, None) => Mask::None,
            (false, Some(_)) => Mask::Allowed(window_mask(&part.sequences[0], spec)),
        };
        Self { target: Target::new(&written), sources, mask }
    }
}

/// The entries that any of the sequence's queries sees.
fn visible(sequence: &BatchSequence, spec: &Attention) -> Range<usize> {
    spec.visible(sequence.kv_len, sequence.end()).start..sequence.end()
}

/// `[batch, 1, 1, keys]`, unless the sequences are equally long.
fn padding_mask(part: Part, spec: &Attention) -> Mask {
    let lengths: Vec<usize> = part.sequences.iter().map(|sequence| visible(sequence, spec).len()).collect();
    let longest = lengths.iter().copied().max().unwrap_or(0);
    if lengths.iter().all(|&length| length == longest) {
        return Mask::None;
    }
    let allowed: Vec<u8> =
        lengths.iter().flat_map(|&length| (0..longest).map(move |at| u8::from(at < length))).collect();
    Mask::Allowed(Array::from_slice(&allowed, &[lengths.len(), 1, 1, longest]).cast(Dtype::Bool))
}

/// `[queries, keys]`. For all that the stock op's causal mask cannot express.
fn window_mask(sequence: &BatchSequence, spec: &Attention) -> Array {
    let count = sequence.rows.len();
    let bound = |of: fn(Range<usize>) -> usize| {
        indices((0..count).map(|offset| of(spec.visibility().of_token(sequence, offset)))).reshape(&[count, 1])
    };
    let keys = indices(visible(sequence, spec));
    bound(|visible| visible.start).less_equal(&keys).and(&keys.less(&bound(|visible| visible.end)))
}
