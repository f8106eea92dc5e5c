//! Attention of each sequence to the whole of itself, with no KV cache: an encoder's.
//!
//! Its sequences are short, so a panel of queries scores every key at once and needs no running softmax.

use std::ops::Range;

use crate::{
    Cpu, Rows,
    panel::{self, Factor, PANEL},
    rows::{RowsMut, pieces},
    scratch::Scratch,
    simd::{Ahead, LANES, Lanes, Vector, math, vectorised},
};

/// Queries in one task, which share a copy of their head's keys and values.
const QUERIES: usize = 16 * PANEL;

#[derive(Debug, Clone, Copy)]
pub struct CachelessAttention<'a> {
    pub queries: Rows<'a>,
    pub keys: Rows<'a>,
    pub values: Rows<'a>,
    pub heads: usize,
    pub scale: f32,
    /// A row for each head, to add to the score of a key this far after its query. The middle is distance zero, and
    /// the ends stand for all that lies beyond.
    pub relative_bias: Option<Rows<'a>>,
}

struct Task {
    sequence: Range<usize>,
    head: usize,
    queries: Range<usize>,
}

impl Cpu {
    /// Writes `[tokens, heads * dim]`. The sequences' tokens must follow one another.
    pub fn attend_cacheless(&self, spec: &CachelessAttention, sequences: &[Range<usize>], out: &mut [f32]) {
        let end = sequences.iter().try_fold(0, |end, tokens| (tokens.start == end).then_some(tokens.end));
        assert_eq!(end, Some(spec.queries.count), "the sequences do not cover the batch");
        let mut tasks = Vec::new();
        // With heads outermost, each thread's share has as many long sequences as the others'.
        for head in 0..spec.heads {
            for sequence in sequences {
                let task = |queries| Task { sequence: sequence.clone(), head, queries };
                tasks.extend(pieces(sequence.clone(), QUERIES).map(task));
            }
        }
        let out = RowsMut::new(out, spec.queries.width);
        // SAFETY: each head of each token is in one task.
        self.for_each(&mut tasks, 1, &|task| vectorised!(self.isa, V => unsafe { task.run::<V>(spec, &out) }));
    }
}

impl Task {
    /// # Safety
    /// Nothing else may use this head of these queries in `out`.
    #[inline(always)]
    unsafe fn run<V: Vector>(&self, spec: &CachelessAttention, out: &RowsMut) {
        let dim = spec.queries.width / spec.heads;
        let columns = self.head * dim..(self.head + 1) * dim;
        let words = dim.next_multiple_of(LANES);
        let length = self.sequence.len();
        // The padding spreads a column of values over the cache's sets.
        let value_stride = words + PANEL;
        let mut keys = Scratch::new(length * words);
        let mut values = Scratch::new(length * value_stride);
        for (index, token) in self.sequence.clone().enumerate() {
            keys[index * words..][..dim].copy_from_slice(&spec.keys.row(token)[columns.clone()]);
            values[index * value_stride..][..dim].copy_from_slice(&spec.values.row(token)[columns.clone()]);
        }
        let keys = Factor::<false> { values: &keys, stride: words };
        let values = Factor::<true> { values: &values, stride: value_stride };
        let biases = spec.relative_bias.map(|bias| self.diagonals(bias.row(self.head)));
        let mut rows = Scratch::zeroed(PANEL * words);
        let mut packed = Scratch::new(PANEL * words);
        let mut scores = Scratch::new(length * PANEL);
        let mut ahead = Ahead::idle(keys.values);
        for queries in pieces(self.queries.clone(), PANEL) {
            for (token, row) in queries.clone().zip(rows.chunks_mut(words)) {
                row[..dim].copy_from_slice(&spec.queries.row(token)[columns.clone()]);
            }
            panel::pack::<V>(&rows, &mut packed);
            math::scale(&mut packed, spec.scale);
            if let Some(biases) = &biases {
                let diagonals = biases[queries.start - self.queries.start..].windows(PANEL);
                let keys_backwards = scores.as_chunks_mut::<PANEL>().0.iter_mut().rev();
                keys_backwards.zip(diagonals).for_each(|(scores, biases)| scores.copy_from_slice(biases));
            }
            let count = queries.len();
            panel::multiply::<V, _>(keys, &packed[..dim * PANEL], count, &mut scores, biases.is_some(), &mut ahead);
            let totals = exponentiate::<V::Widest>(&mut scores, count);
            panel::multiply::<V, _>(values, &scores, count, &mut packed[..dim * PANEL], false, &mut ahead);
            panel::unpack::<V>(&packed, &mut rows, words);
            for ((token, sums), total) in queries.zip(rows.chunks(words)).zip(totals) {
                // SAFETY: the caller's promise.
                let out = unsafe { out.part(token, columns.clone()) };
                let share = total.recip();
                out.iter_mut().zip(sums).for_each(|(out, sum)| *out = sum * share);
            }
        }
    }

    /// Entry `i + j` is the bias between the task's query `i` and the key `j` before the sequence's last.
    fn diagonals(&self, by_distance: &[f32]) -> Scratch {
        let furthest = self.sequence.end - 1 - self.queries.start + by_distance.len() / 2;
        let mut diagonals = Scratch::new(self.sequence.len() + self.queries.len() + PANEL);
        for (index, bias) in diagonals.iter_mut().enumerate() {
            *bias = by_distance[furthest.saturating_sub(index).min(by_distance.len() - 1)];
        }
        diagonals
    }
}

/// Turns the first `count` lanes of a panel of scores into weights, and returns each lane's sum of them.
#[inline(always)]
fn exponentiate<W: Lanes>(scores: &mut [f32], count: usize) -> [f32; PANEL] {
    let scores = scores.as_chunks_mut::<PANEL>().0;
    let mut totals = [0.0; PANEL];
    for lane in (0..count).step_by(W::COUNT) {
        let mut peak = W::splat(f32::MIN);
        for scores in scores.iter() {
            peak = W::read(&scores[lane..]).max(peak);
        }
        let mut total = W::zero();
        for scores in scores.iter_mut() {
            let weights = math::exp_negative(W::read(&scores[lane..]) - peak);
            weights.write(&mut scores[lane..]);
            total = total + weights;
        }
        total.write(&mut totals[lane..]);
    }
    totals
}
