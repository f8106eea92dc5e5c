//! Attention over a ragged batch: queries and keys are prepared, the caches are written, and then each sequence takes
//! the [`decode`] form if it has one token or the [`prefill`] form if it has more.

mod decode;
mod prefill;
mod rope;

use std::ops::Range;

pub use rope::Rope;

use crate::{
    Cpu, Floats, FloatsMut, GRAIN, Matrix, Norm, Rows,
    rows::{RowsMut, pieces},
    scratch::Scratch,
    simd::{LANES, Vector, math, vectorised},
};

/// Below every real score, yet finite, so that a query that has seen only masked keys gives zeros and not NaN.
const NO_SCORE: f32 = f32::MIN;

/// In order: clip, norm and rotate, write keys and values after those held, attend, gate.
#[derive(Debug, Clone, Copy)]
pub struct Attention<'a> {
    pub heads: usize,
    pub kv_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    pub causal: bool,
    /// A query sees only the entries that are less than this far from its own, on either side.
    pub window: Option<usize>,
    pub clip: Option<f32>,
    /// Over the first `span` dimensions of each head.
    pub query_norm: Option<Norm<'a>>,
    pub key_norm: Option<Norm<'a>>,
    pub norm_after_rope: bool,
    pub rope: Option<Rope<'a>>,
}

/// What attention takes of each token.
#[derive(Debug, Clone, Copy)]
pub struct Projections<'a> {
    pub queries: Rows<'a>,
    pub keys: Rows<'a>,
    /// Without them, a value is the start of its key.
    pub values: Option<Rows<'a>>,
    /// The output is multiplied by its sigmoid.
    pub gate: Option<Rows<'a>>,
    pub positions: &'a [[i32; 3]],
    /// Multiplies the token's scores.
    pub scales: &'a [f32],
}

/// One sequence's keys and values, each `[kv_heads, capacity, dim]`.
#[derive(Debug)]
pub struct Cache<'a> {
    /// The sequence's tokens among the batch's.
    pub tokens: Range<usize>,
    /// Entries before these tokens.
    pub held: usize,
    pub keys: FloatsMut<'a>,
    pub values: Option<FloatsMut<'a>>,
}

/// One key head of one sequence, and the query heads that read it.
struct Head<'a> {
    spec: &'a Attention<'a>,
    index: usize,
    tokens: Range<usize>,
    held: usize,
    keys: Matrix<'a>,
    values: Matrix<'a>,
    /// Every token's prepared queries.
    queries: Rows<'a>,
}

enum Task<'a> {
    Decode { head: &'a Head<'a>, entries: Range<usize>, partial: &'a mut [f32] },
    Prefill { head: &'a Head<'a>, queries: Range<usize> },
}

impl Cpu {
    /// Writes `[tokens, heads * value_dim]`. The caches' tokens must follow one another.
    pub fn attend(&self, spec: &Attention, inputs: &Projections, caches: &mut [Cache], out: &mut [f32]) {
        let end = caches.iter().try_fold(0, |end, cache| (cache.tokens.start == end).then_some(cache.tokens.end));
        assert_eq!(end, Some(inputs.queries.count), "the sequences do not cover the batch");
        let (query_width, width) = (spec.heads * spec.key_dim, (spec.heads + spec.kv_heads) * spec.key_dim);
        let mut prepared = Scratch::new(inputs.queries.count * width);
        self.for_rows(&mut prepared, width, &|token, out| {
            vectorised!(self.isa, V => spec.prepare::<V>(inputs, token, out));
        });
        let prepared = Rows::new(&prepared, width);
        self.write_entries(spec, prepared.columns(query_width..width), inputs.values, caches);

        let heads: Vec<_> = caches.iter().flat_map(|cache| cache.heads(spec, prepared)).collect();
        self.attend_heads(spec, &heads, out);
        if let Some(gate) = inputs.gate {
            self.for_rows(out, gate.width, &|token, out| {
                vectorised!(self.isa, V => {
                    for (out, gate) in out.chunks_mut(LANES).zip(gate.row(token).chunks(LANES)) {
                        (V::read_some(out, 0.0) * math::sigmoid(V::read_some(gate, 0.0))).write_some(out);
                    }
                });
            });
        }
    }

    fn write_entries(&self, spec: &Attention, keys: Rows, values: Option<Rows>, caches: &mut [Cache]) {
        let mut writes = Vec::new();
        for Cache { tokens, held, keys: key_cache, values: value_cache } in caches {
            assert_eq!(values.is_some(), value_cache.is_some(), "the cache does not suit this attention");
            let values = value_cache.as_mut().zip(values).map(|(cache, rows)| (cache, rows, spec.clip));
            for (cache, rows, clip) in [(key_cache, keys, None)].into_iter().chain(values) {
                let dim = rows.width / spec.kv_heads;
                for (index, head) in cache.split(spec.kv_heads).into_iter().enumerate() {
                    writes.push((head, *held, rows.columns(index * dim..(index + 1) * dim), tokens.clone(), clip));
                }
            }
        }
        let grain = if keys.count * keys.width < GRAIN { writes.len() } else { 1 };
        self.for_each(&mut writes, grain, &|(head, held, rows, tokens, limit)| {
            let mut entry = Scratch::new(rows.width);
            vectorised!(self.isa, V => {
                for (index, token) in tokens.clone().enumerate() {
                    entry.copy_from_slice(rows.row(token));
                    clip(&mut entry, *limit);
                    head.narrow((*held + index) * rows.width, &entry);
                }
            });
        });
    }

    fn attend_heads(&self, spec: &Attention, heads: &[Head], out: &mut [f32]) {
        let out = RowsMut::new(out, spec.heads * spec.value_dim);
        let decoding = || heads.iter().filter(|head| head.tokens.len() == 1);
        let partial_len = decode::partial_len(spec);
        let mut partials = Scratch::new(decoding().map(|head| decode::spans(head).count() * partial_len).sum());
        let mut slots = partials.chunks_mut(partial_len);
        let mut tasks = Vec::new();
        for head in heads {
            if head.tokens.len() == 1 {
                let spans = decode::spans(head).zip(&mut slots);
                tasks.extend(spans.map(|(entries, partial)| Task::Decode { head, entries, partial }));
            } else {
                let all = 0..head.tokens.len() * spec.group();
                tasks.extend(pieces(all, prefill::QUERIES).map(|queries| Task::Prefill { head, queries }));
            }
        }
        self.for_each(&mut tasks, 1, &|task| match task {
            Task::Decode { head, entries, partial } => {
                vectorised!(self.isa, V => decode::attend::<V>(head, entries.clone(), partial));
            }
            // SAFETY: every query of every head is in one task.
            Task::Prefill { head, queries } => unsafe {
                vectorised!(self.isa, V => prefill::attend::<V>(head, queries.clone(), &out));
            },
        });
        let mut rest = &*partials;
        for head in decoding() {
            let (own, later) = rest.split_at(decode::spans(head).count() * partial_len);
            let width = spec.group() * spec.value_dim;
            // SAFETY: the tasks have ended.
            let out = unsafe { out.part(head.tokens.start, head.index * width..(head.index + 1) * width) };
            vectorised!(self.isa, V => decode::merge(spec, own, out));
            rest = later;
        }
    }
}

#[inline(always)]
fn clip(values: &mut [f32], limit: Option<f32>) {
    if let Some(limit) = limit {
        values.iter_mut().for_each(|value| *value = value.clamp(-limit, limit));
    }
}

impl Attention<'_> {
    /// Query heads for each key head.
    #[inline(always)]
    fn group(&self) -> usize {
        self.heads / self.kv_heads
    }

    /// Writes a token's queries, already scaled, and then its keys.
    #[inline(always)]
    fn prepare<V: Vector>(&self, inputs: &Projections, token: usize, out: &mut [f32]) {
        let turn = self.rope.as_ref().map(|rope| rope.turn(inputs.positions[token], rope.scale));
        let (queries, keys) = out.split_at_mut(self.heads * self.key_dim);
        for (out, rows, norm) in [(&mut *queries, inputs.queries, self.query_norm), (keys, inputs.keys, self.key_norm)]
        {
            out.copy_from_slice(rows.row(token));
            clip(out, self.clip);
            for (index, head) in out.chunks_mut(self.key_dim).enumerate() {
                if let (Some(norm), false) = (norm, self.norm_after_rope) {
                    norm.apply_to_span::<V>(index, &mut head[..norm.span]);
                }
                if let Some(turn) = &turn {
                    turn.apply(head);
                }
                if let (Some(norm), true) = (norm, self.norm_after_rope) {
                    norm.apply_to_span::<V>(index, &mut head[..norm.span]);
                }
            }
        }
        math::scale(queries, inputs.scales[token]);
    }
}

impl Cache<'_> {
    fn heads<'a>(&'a self, spec: &'a Attention, queries: Rows<'a>) -> impl Iterator<Item = Head<'a>> {
        let head = move |all: Floats<'a>, dim: usize, index: usize| {
            let start = index * (all.len() / spec.kv_heads);
            Matrix::dense(all.slice(start..start + (self.held + self.tokens.len()) * dim), dim)
        };
        (0..spec.kv_heads).map(move |index| {
            let keys = head(self.keys.as_floats(), spec.key_dim, index);
            let values = self.values.as_ref().map_or(keys, |values| head(values.as_floats(), spec.value_dim, index));
            Head { spec, index, tokens: self.tokens.clone(), held: self.held, keys, values, queries }
        })
    }
}

impl Head<'_> {
    /// The entries that one of the sequence's new tokens sees.
    #[inline(always)]
    fn visible(&self, token: usize) -> Range<usize> {
        let own = self.held + token;
        let window = self.spec.window.unwrap_or(self.keys.rows);
        let end = if self.spec.causal { own + 1 } else { self.keys.rows.min(own.saturating_add(window)) };
        (own + 1).saturating_sub(window)..end
    }

    /// The batch's token and the query head of one of this head's queries, which run through heads and then tokens.
    #[inline(always)]
    fn locate(&self, query: usize) -> (usize, usize) {
        let group = self.spec.group();
        (self.tokens.start + query / group, self.index * group + query % group)
    }

    #[inline(always)]
    fn query(&self, query: usize) -> &[f32] {
        let (token, head) = self.locate(query);
        &self.queries.row(token)[head * self.spec.key_dim..][..self.spec.key_dim]
    }
}
