//! Attention over a ragged batch and a pool of blocks. Queries and keys are prepared, the new entries are written, and
//! the work is cut into [`spans`]. A span takes the [`decode`] form if it has few queries and the [`prefill`] form if it
//! has more.

mod decode;
mod entries;
mod head;
mod merge;
mod prefill;
mod rope;
mod spans;
mod sparse;
mod spec;

use std::ops::Range;

pub use entries::Entries;
use head::Head;
pub use rope::Rope;
use spans::Spans;
pub use sparse::{Indexer, Selection};
use spec::clip;
pub use spec::{Attention, Cache, Projections, Sequence};

use crate::{
    Cpu, Rows,
    cpu::GRAIN,
    rows::{RowsMut, pieces},
    scratch::Scratch,
    simd::{LANES, Vector, math, vectorised},
};

struct Task<'a> {
    head: Head<'a>,
    queries: Range<usize>,
    /// Where the results go, unless the span is whole.
    partials: Option<&'a mut [f32]>,
}

impl Cpu {
    /// Writes `[tokens, heads * value_dim]`. The sequences' tokens must follow one another.
    pub fn attend(
        &self,
        spec: &Attention,
        inputs: &Projections,
        mut cache: Cache,
        sequences: &[Sequence],
        out: &mut [f32],
    ) {
        let end = sequences.iter().try_fold(0, |end, it| (it.tokens.start == end).then_some(it.tokens.end));
        assert_eq!(end, Some(inputs.queries.count), "the sequences do not cover the batch");
        let query_width = spec.heads * spec.key_dim;
        let width = (spec.heads + spec.kv_heads) * spec.key_dim;
        let mut prepared = Scratch::new(inputs.queries.count * width);
        self.for_rows(&mut prepared, width, &|token, out| {
            vectorised!(self.isa, V => spec.prepare::<V>(inputs, token, out));
        });
        let prepared = Rows::new(&prepared, width);
        self.write_entries(spec, prepared.columns(query_width..width), inputs.values, &mut cache, sequences);
        let spans =
            if self.is_batch_invariant() { Spans::by_token(spec, sequences) } else { Spans::new(spec, sequences) };
        self.attend_spans(spec, prepared, &cache, &spans, out);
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

    fn write_entries(
        &self,
        spec: &Attention,
        keys: Rows,
        values: Option<Rows>,
        cache: &mut Cache,
        sequences: &[Sequence],
    ) {
        assert_eq!(values.is_some(), cache.values.is_some(), "the cache does not suit this attention");
        let values = cache.values.as_mut().zip(values).map(|(entries, rows)| (entries, rows, spec.clip));
        let mut writes = Vec::new();
        for (entries, rows, clip) in [(&mut cache.keys, keys, None)].into_iter().chain(values) {
            let dim = rows.width / spec.kv_heads;
            for (index, head) in entries.split(spec.kv_heads).into_iter().enumerate() {
                writes.push((head, rows.columns(index * dim..(index + 1) * dim), clip));
            }
        }
        let grain = if keys.count * keys.width < GRAIN { writes.len() } else { 1 };
        self.for_each(&mut writes, grain, &|(head, rows, limit)| {
            let mut values = Scratch::new(rows.width);
            vectorised!(self.isa, V => {
                for sequence in sequences {
                    for (entry, token) in (sequence.kv_len..).zip(sequence.tokens.clone()) {
                        values.copy_from_slice(rows.row(token));
                        clip(&mut values, *limit);
                        head.write::<V>(entries::row_of(sequence.table, entry), &values);
                    }
                }
            });
        });
    }

    fn attend_spans(&self, spec: &Attention, queries: Rows, cache: &Cache, spans: &Spans, out: &mut [f32]) {
        let keys = cache.keys.matrix(spec.key_dim);
        let values = cache.values.as_ref().map_or(keys, |values| values.matrix(spec.value_dim));
        let partial_len = merge::partial_len(spec);
        let partial_queries: usize = spans.partial.iter().map(|span| span.tokens.len() * spec.heads).sum();
        let mut partials = Scratch::new(partial_queries * partial_len);
        let mut free = &mut *partials;
        let mut tasks = Vec::new();
        for (spans, is_partial) in [(&spans.whole, false), (&spans.partial, true)] {
            for (span, index) in spans.iter().flat_map(|span| (0..spec.kv_heads).map(move |index| (span, index))) {
                let [keys, values] = [keys, values].map(|all| all.member(index, spec.kv_heads));
                let head = Head { spec, index, span, keys, values, queries };
                for queries in pieces(0..head.query_count(), prefill::QUERIES) {
                    let partials = if is_partial { free.split_off_mut(..queries.len() * partial_len) } else { None };
                    tasks.push(Task { head, queries, partials });
                }
            }
        }
        let rows = RowsMut::new(out, spec.heads * spec.value_dim);
        // SAFETY: every query of a whole span is in one task.
        self.for_each(&mut tasks, 1, &|task| unsafe { self.run_task(task, &rows) });
        if !spans.partial.is_empty() {
            self.merge(spec, &spans.partial, &partials, out);
        }
    }

    /// # Safety
    /// If the task has no partials, nothing else may use its queries' parts of `out`.
    unsafe fn run_task(&self, Task { head, queries, partials }: &mut Task, out: &RowsMut) {
        if let Some(partials) = partials.as_mut().filter(|_| decode::suits(head) && queries.len() == head.query_count())
        {
            return vectorised!(self.isa, V => decode::attend::<V>(head, partials));
        }
        let dim = head.spec.value_dim;
        let mut finish = |query: usize, sums: &[f32], peak: f32, total: f32| match partials {
            Some(partials) => {
                let partial = &mut partials[(query - queries.start) * merge::partial_len(head.spec)..];
                partial[..dim].copy_from_slice(sums);
                partial[dim..dim + 2].copy_from_slice(&[peak, total]);
            }
            None => {
                let (token, index) = head.locate(query);
                // SAFETY: the caller's promise.
                let out = unsafe { out.part(token, index * dim..(index + 1) * dim) };
                out.copy_from_slice(sums);
                math::scale(out, (total + head.spec.sink_weight(index, peak)).recip());
            }
        };
        vectorised!(self.isa, V => prefill::attend::<V>(head, queries.clone(), &mut finish));
    }
}
