//! Cutting a batch's attention into spans: some tokens, and a stretch of the entries that they see.
//!
//! A sequence with few new tokens is bound by reading its entries. So the blocks that several such sequences share form
//! spans of their own, which are read once for all of them (cascade attention), and long stretches are cut up for
//! threads to share. Each token's spans are then merged by log-sum-exp.

use std::ops::Range;

use tailrace_types::{BLOCK_SIZE, BlockId};

use super::spec::{Attention, Sequence};
use crate::{rows::pieces, simd::LANES};

/// The most new tokens of a sequence that is cut into spans: a decode with its drafts.
const FEW_TOKENS: usize = 8;
const SHORTEST_SPAN: usize = 512;
const MOST_SPANS: usize = 32;

#[derive(Debug, Clone)]
pub(super) struct Token {
    /// Among the batch's.
    pub row: usize,
    /// The entries of the span that it sees. Both ends ascend from one token of a span to the next.
    pub visible: Range<usize>,
}

#[derive(Debug)]
pub(super) struct Span<'a> {
    pub table: &'a [BlockId],
    pub tokens: Vec<Token>,
}

#[derive(Debug, Default)]
pub(super) struct Spans<'a> {
    /// Each is all that its tokens see.
    pub whole: Vec<Span<'a>>,
    /// Their results must be merged.
    pub partial: Vec<Span<'a>>,
}

/// Consecutive entries of a table that some sequences all see, in the same blocks.
struct Shared {
    entries: Range<usize>,
    sequences: Vec<usize>,
}

impl<'a> Spans<'a> {
    pub fn new(spec: &Attention, sequences: &[Sequence<'a>]) -> Self {
        let mut spans = Self::default();
        let mut short = Vec::new();
        for sequence in sequences {
            let token = |(index, row)| Token { row, visible: spec.visible(sequence, index) };
            let span = Span { table: sequence.table, tokens: sequence.tokens.clone().enumerate().map(token).collect() };
            if span.tokens.len() > FEW_TOKENS { &mut spans.whole } else { &mut short }.push(span);
        }
        // Where each sequence's entries that are in no span yet begin.
        let mut rest: Vec<usize> = short.iter().map(|span| span.entries().start).collect();
        for Shared { entries, sequences } in shared_entries(&short) {
            for &index in &sequences {
                spans.add(short[index].table, &short[index].tokens, rest[index]..entries.start);
                rest[index] = entries.end;
            }
            let tokens: Vec<_> = sequences.iter().flat_map(|&index| short[index].tokens.iter().cloned()).collect();
            spans.add(short[sequences[0]].table, &tokens, entries);
        }
        for (span, start) in short.iter().zip(rest) {
            spans.add(span.table, &span.tokens, start..span.entries().end);
        }
        spans
    }

    /// Each token has the spans that it would have if it were decoded alone.
    pub fn by_token(spec: &Attention, sequences: &[Sequence<'a>]) -> Self {
        let mut spans = Self::default();
        for sequence in sequences {
            for (index, row) in sequence.tokens.clone().enumerate() {
                let visible = spec.visible(sequence, index);
                spans.add(sequence.table, &[Token { row, visible: visible.clone() }], visible);
            }
        }
        // The tokens then read the same entries one after another, while those are in the processor's cache.
        spans.partial.sort_by_key(|span| span.entries().start);
        spans
    }

    fn add(&mut self, table: &'a [BlockId], tokens: &[Token], entries: Range<usize>) {
        if entries.is_empty() {
            return;
        }
        let count = entries.len().div_ceil(SHORTEST_SPAN).min(MOST_SPANS);
        for piece in pieces(entries.clone(), entries.len().div_ceil(count).next_multiple_of(LANES)) {
            let inside = |entry: usize| entry.clamp(piece.start, piece.end);
            let token =
                |token: &Token| Token { visible: inside(token.visible.start)..inside(token.visible.end), ..*token };
            self.partial.push(Span { table, tokens: tokens.iter().map(token).collect() });
        }
    }
}

impl Span<'_> {
    /// Those that any of its tokens sees.
    #[inline(always)]
    pub fn entries(&self) -> Range<usize> {
        self.tokens[0].visible.start..self.tokens[self.tokens.len() - 1].visible.end
    }

    /// Those that all of its tokens see.
    pub fn common_entries(&self) -> Range<usize> {
        self.tokens[self.tokens.len() - 1].visible.start..self.tokens[0].visible.end
    }
}

/// In ascending order of their first entries. Prefixes may nest: all may share one stretch, and some of them the next.
fn shared_entries(sequences: &[Span]) -> Vec<Shared> {
    if sequences.len() < 2 {
        return Vec::new();
    }
    let mut uses = Vec::new();
    for (index, span) in sequences.iter().enumerate() {
        let common = span.common_entries();
        let places = common.start.div_ceil(BLOCK_SIZE)..common.end / BLOCK_SIZE;
        uses.extend(places.map(|place| (place, span.table[place], index)));
    }
    uses.sort_unstable();
    let mut all: Vec<Shared> = Vec::new();
    for users in uses.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).filter(|users| users.len() > 1) {
        let start = users[0].0 * BLOCK_SIZE;
        let sequences = users.iter().map(|&(.., index)| index);
        let continues = |shared: &&mut Shared| {
            shared.entries.end == start && sequences.clone().eq(shared.sequences.iter().copied())
        };
        match all.iter_mut().rev().find(continues) {
            Some(shared) => shared.entries.end += BLOCK_SIZE,
            None => all.push(Shared { entries: start..start + BLOCK_SIZE, sequences: sequences.collect() }),
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::{super::entries::row_of, *};

    #[test]
    fn each_shared_block_is_read_once() {
        let spec = Attention {
            heads: 1,
            kv_heads: 1,
            key_dim: 8,
            value_dim: 8,
            causal: true,
            window: None,
            chunked: false,
            sinks: None,
            clip: None,
            query_norm: None,
            key_norm: None,
            norm_after_rope: false,
            rope: None,
        };
        // Three share 20 blocks, two of those share 3 more, and the last shares nothing.
        let tables: [Vec<BlockId>; 4] = [
            (0..23).chain([40]).collect(),
            (0..20).chain(30..34).collect(),
            (0..23).chain([41]).collect(),
            (50..74).collect(),
        ];
        let tokens = [0..1, 1..2, 2..5, 5..6];
        let sequences: Vec<_> = tables
            .iter()
            .zip(tokens)
            .map(|(table, tokens)| Sequence {
                tokens,
                kv_len: 1500,
                table,
                bidirectional: &[],
                outreaches_window: false,
            })
            .collect();
        let mut reads = HashMap::new();
        let mut seen = [0; 6];
        for span in Spans::new(&spec, &sequences).partial {
            span.entries().for_each(|entry| *reads.entry(row_of(span.table, entry)).or_insert(0) += 1);
            span.tokens.iter().for_each(|token| seen[token.row] += token.visible.len());
        }
        assert!(reads.values().all(|&count| count == 1));
        assert_eq!(seen, [1501, 1501, 1501, 1502, 1503, 1501]);
    }
}
