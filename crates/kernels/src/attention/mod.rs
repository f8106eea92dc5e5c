//! Attention over a ragged batch: queries and keys are prepared, the caches are written, and then each sequence takes
//! the [`decode`] form if it has one token or the [`prefill`] form if it has more.

mod decode;
mod head;
mod prefill;
mod rope;
mod spec;

use std::ops::Range;

use head::Head;
pub use rope::Rope;
use spec::clip;
pub use spec::{Attention, Cache, Projections};

use crate::{
    Cpu, Rows,
    cpu::GRAIN,
    rows::{RowsMut, pieces},
    scratch::Scratch,
    simd::{LANES, Vector, math, vectorised},
};

enum Task<'a> {
    Decode { head: &'a Head<'a>, entries: Range<usize>, partial: &'a mut [f32] },
    Prefill { head: &'a Head<'a>, queries: Range<usize> },
}

impl Cpu {
    /// Writes `[tokens, heads * value_dim]`. The caches' tokens must follow one another.
    pub fn attend(&self, spec: &Attention, inputs: &Projections, caches: &mut [Cache], out: &mut [f32]) {
        let end = caches.iter().try_fold(0, |end, cache| (cache.tokens.start == end).then_some(cache.tokens.end));
        assert_eq!(end, Some(inputs.queries.count), "the sequences do not cover the batch");
        let query_width = spec.heads * spec.key_dim;
        let width = (spec.heads + spec.kv_heads) * spec.key_dim;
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
        for Cache { tokens, kv_len, keys: key_cache, values: value_cache } in caches {
            assert_eq!(values.is_some(), value_cache.is_some(), "the cache does not suit this attention");
            let values = value_cache.as_mut().zip(values).map(|(cache, rows)| (cache, rows, spec.clip));
            for (cache, rows, clip) in [(key_cache, keys, None)].into_iter().chain(values) {
                let dim = rows.width / spec.kv_heads;
                for (index, head) in cache.split(spec.kv_heads).into_iter().enumerate() {
                    writes.push((head, *kv_len, rows.columns(index * dim..(index + 1) * dim), tokens.clone(), clip));
                }
            }
        }
        let grain = if keys.count * keys.width < GRAIN { writes.len() } else { 1 };
        self.for_each(&mut writes, grain, &|(head, kv_len, rows, tokens, limit)| {
            let mut entry = Scratch::new(rows.width);
            vectorised!(self.isa, V => {
                for (index, token) in tokens.clone().enumerate() {
                    entry.copy_from_slice(rows.row(token));
                    clip(&mut entry, *limit);
                    head.narrow((*kv_len + index) * rows.width, &entry);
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
