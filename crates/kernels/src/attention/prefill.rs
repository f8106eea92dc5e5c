//! Many queries. They lie in panels, so both matmuls are [`panel::multiply`] and the running softmax over
//! blocks of keys never crosses lanes.

use std::ops::Range;

use super::head::{Head, NO_SCORE};
use crate::{
    panel::{self, Factor, PANEL},
    rows::pieces,
    scratch::Scratch,
    simd::{Ahead, LANES, Lanes, Vector, math},
};

/// Queries in one task, which share the widening of each key and value.
pub(super) const QUERIES: usize = 16 * PANEL;
/// Keys in one block.
const KEYS: usize = 96;

/// The running softmax of one panel of queries.
struct Softmax<'a> {
    /// The entries that each lane sees.
    visible: [Range<usize>; PANEL],
    peaks: [f32; PANEL],
    totals: [f32; PANEL],
    /// A panel of the weighted sums of values.
    sums: &'a mut [f32],
}

/// Takes a query, its weighted sum of values, its largest score, and the sum of its weights relative to that score.
pub(super) type Finish<'a> = dyn FnMut(usize, &[f32], f32, f32) + 'a;

#[inline(always)]
pub(super) fn attend<V: Vector>(head: &Head, queries: Range<usize>, finish: &mut Finish) {
    let key_dim = head.spec.key_dim;
    let value_dim = head.spec.value_dim;
    let key_words = key_dim.next_multiple_of(LANES);
    let value_words = value_dim.next_multiple_of(LANES);
    // The padding spreads a column of values over the cache's sets.
    let panels = queries.len().div_ceil(PANEL);
    let value_stride = value_words + PANEL;
    let mut rows = Scratch::zeroed(PANEL * key_words.max(value_words));
    let mut packed = Scratch::new(panels * PANEL * key_words);
    let mut sums = Scratch::zeroed(panels * PANEL * value_words);
    let mut block = Scratch::new(KEYS * (key_words + value_stride + PANEL));
    let (keys, rest) = block.split_at_mut(KEYS * key_words);
    let (values, scores) = rest.split_at_mut(KEYS * value_stride);

    let mut ahead = Ahead::idle(keys);
    let mut softmaxes = Vec::with_capacity(panels);
    let buffers = packed.chunks_mut(PANEL * key_words).zip(sums.chunks_mut(PANEL * value_words));
    for (own, (packed, sums)) in pieces(queries.clone(), PANEL).zip(buffers) {
        // Spare lanes repeat the last query.
        let lanes: [usize; PANEL] = std::array::from_fn(|lane| (own.start + lane).min(own.end - 1));
        for (query, row) in lanes.into_iter().zip(rows.chunks_mut(key_words)) {
            row[..key_dim].copy_from_slice(head.query(query));
        }
        panel::pack::<V>(&rows, packed);
        let visible = lanes.map(|query| head.visible(query));
        softmaxes.push(Softmax { visible, peaks: [NO_SCORE; PANEL], totals: [0.0; PANEL], sums });
    }

    for entries in pieces(head.visible(queries.start).start..head.visible(queries.end - 1).end, KEYS) {
        head.widen::<V>(&head.keys, entries.clone(), key_dim, keys, key_words);
        head.widen::<V>(&head.values, entries.clone(), value_dim, values, value_stride);
        for (softmax, packed) in softmaxes.iter_mut().zip(packed.chunks(PANEL * key_words)) {
            let visible = entries.start.max(softmax.visible[0].start)..entries.end.min(softmax.visible[PANEL - 1].end);
            if visible.is_empty() {
                continue;
            }
            let skipped = visible.start - entries.start;
            let scores = &mut scores[..visible.len() * PANEL];
            let keys = Factor::<false> { values: &keys[skipped * key_words..], stride: key_words };
            panel::multiply::<V, _>(keys, &packed[..key_dim * PANEL], PANEL, scores, false, &mut ahead);
            softmax.mask(visible, scores);
            softmax.weigh::<V::Widest>(scores);
            let values = Factor::<true> { values: &values[skipped * value_stride..], stride: value_stride };
            panel::multiply::<V, _>(values, scores, PANEL, &mut softmax.sums[..value_dim * PANEL], true, &mut ahead);
        }
    }

    for (own, softmax) in pieces(queries, PANEL).zip(softmaxes) {
        panel::unpack::<V>(softmax.sums, &mut rows, value_words);
        for (lane, (query, row)) in own.zip(rows.chunks(value_words)).enumerate() {
            finish(query, &row[..value_dim], softmax.peaks[lane], softmax.totals[lane]);
        }
    }
}

impl Softmax<'_> {
    #[inline(always)]
    fn mask(&self, entries: Range<usize>, scores: &mut [f32]) {
        for (lane, visible) in self.visible.iter().enumerate() {
            let before = entries.start..visible.start.min(entries.end);
            for entry in before.chain(visible.end.max(entries.start)..entries.end) {
                scores[(entry - entries.start) * PANEL + lane] = f32::NEG_INFINITY;
            }
        }
    }

    /// Online softmax: turns a panel of scores into weights under the new maxima, and rescales the running sums.
    #[inline(always)]
    fn weigh<W: Lanes>(&mut self, scores: &mut [f32]) {
        let scores = scores.as_chunks_mut::<PANEL>().0;
        for lane in (0..PANEL / W::COUNT).map(|vector| vector * W::COUNT) {
            let old = W::read(&self.peaks[lane..]);
            let mut peak = old;
            for scores in scores.iter() {
                peak = W::read(&scores[lane..]).max(peak);
            }
            peak.write(&mut self.peaks[lane..]);
            let shrink = math::exp_negative(old - peak);
            for sums in self.sums.as_chunks_mut::<PANEL>().0 {
                (W::read(&sums[lane..]) * shrink).write(&mut sums[lane..]);
            }
            let mut total = W::read(&self.totals[lane..]) * shrink;
            for scores in scores.iter_mut() {
                let weights = math::exp_negative(W::read(&scores[lane..]) - peak);
                weights.write(&mut scores[lane..]);
                total = total + weights;
            }
            total.write(&mut self.totals[lane..]);
        }
    }
}
