//! Packing a plan's chunks into one batch, and running the model over it.

use std::{collections::HashMap, ops::Range};

use tailrace_mlx::Array;
use tailrace_models::{Loaded, State};
use tailrace_ops::{Batch, Ops, Sequence, Token, Tokens};
use tailrace_types::{Chunk, Input, StateId, Tile, TileKey, TokenId};

use crate::logprobs::Scores;

/// A prompt's logits are made this many rows at a time, since all of a chunk's could outweigh the model.
pub(crate) const SCORED_ROWS: usize = 16;

/// The tokens of the step before, which may still be on their way.
pub(crate) struct LastSampled {
    pub tokens: Array,
    pub states: Vec<StateId>,
}

pub(crate) struct Forward<'a> {
    pub ops: &'a Ops,
    pub loaded: &'a Loaded,
    pub encodings: &'a HashMap<TileKey, Tokens>,
    pub last_sampled: Option<&'a LastSampled>,
}

/// A step whose tokens have yet to be drawn.
#[derive(Default)]
pub(crate) struct Forwarded {
    /// One row for each of `states`, if there are any.
    pub logits: Option<Tokens>,
    pub states: Vec<StateId>,
    /// For each chunk that asked, its scores in blocks.
    pub prompt_scores: Vec<Vec<Scores>>,
}

/// Rows of the batch that take rows of a tile's encoding instead of an embedding.
struct Splice<'a> {
    row: usize,
    tile: &'a Tile,
    features: Range<usize>,
}

impl Forward<'_> {
    /// `states` are the chunks' own, in the same order.
    pub fn run(&self, chunks: &[Chunk], states: Vec<&mut State>) -> Forwarded {
        let (ops, model) = (self.ops, &self.loaded.model);
        let (mut batch, splices) = self.pack(chunks, states);
        let rows: Vec<Range<usize>> = batch.sequences.iter().map(|sequence| sequence.rows.clone()).collect();
        let sampling = || chunks.iter().zip(&rows).filter(|(chunk, _)| chunk.sample);
        let drawn_rows: Vec<usize> = sampling().map(|(_, rows)| rows.end - 1).collect();
        let draws_from_all = drawn_rows.len() == batch.token_count();
        let is_scored = chunks.iter().any(|chunk| chunk.prompt_logprobs.is_some());
        batch.repeatable = draws_from_all && !is_scored && splices.is_empty() && self.loaded.paging.is_none();

        let mut prompt_scores = Vec::new();
        let logits = ops.step(&mut batch, |batch| {
            let x = self.spliced(model.embed(ops, batch), &splices);
            let mut hidden = model.forward(ops, x, batch, (!draws_from_all && !is_scored).then_some(&drawn_rows));
            if is_scored {
                let scored = chunks.iter().zip(&rows).filter_map(|(chunk, rows)| self.score(chunk, rows, &hidden));
                prompt_scores = scored.collect();
                hidden = ops.select_rows(&hidden, &drawn_rows);
            }
            if drawn_rows.is_empty() { hidden } else { model.logits(ops, &hidden) }
        });
        let states = sampling().map(|(chunk, _)| chunk.state).collect();
        Forwarded { logits: (!drawn_rows.is_empty()).then_some(logits), states, prompt_scores }
    }

    fn pack<'a>(&self, chunks: &'a [Chunk], states: Vec<&'a mut State>) -> (Batch<'a>, Vec<Splice<'a>>) {
        let (mut batch, mut splices) = (Batch::default(), Vec::new());
        for (chunk, state) in chunks.iter().zip(states) {
            let (first_row, held, count) = (batch.token_count(), state.held(), chunk.input.token_count());
            match &chunk.input {
                Input::Tokens(tokens) => batch.tokens.extend(tokens.iter().copied().map(Token::Id)),
                Input::LastSampled => {
                    let last = self.last_sampled.expect("a step follows the one that drew its token");
                    let row = last.states.iter().position(|&state| state == chunk.state);
                    batch.tokens.push(Token::Sampled(row.expect("the step before drew for this state")));
                    batch.last_sampled = Some(last.tokens.clone());
                }
            }
            let own_splices = splices_of(chunk, first_row);
            // Each token's offset on the three axes, and how far it moves the position on.
            let mut places = vec![([0; 3], 1); count];
            for splice in &own_splices {
                let grid = self.loaded.tower.as_ref().and_then(|tower| tower.feature_grid(splice.tile));
                let Some([rows, columns]) = grid else { continue };
                for (place, feature) in places[splice.row - first_row..].iter_mut().zip(splice.features.clone()) {
                    let advance = if feature + 1 == rows * columns { rows.max(columns) } else { 0 };
                    *place = ([0, feature / columns, feature % columns].map(|offset| offset as i32), advance as u16);
                }
            }
            for (offsets, advance) in places {
                let position = state.advance(advance);
                batch.positions.push(offsets.map(|offset| position + offset));
            }
            splices.extend(own_splices);
            batch.sequences.push(Sequence { rows: first_row..first_row + count, held, layers: state.layers() });
        }
        (batch, splices)
    }

    fn spliced(&self, embedded: Tokens, splices: &[Splice<'_>]) -> Tokens {
        if splices.is_empty() {
            return embedded;
        }
        let (text, mut pieces, mut next_row) = (embedded.to_array(), Vec::new(), 0);
        for Splice { row, tile, features } in splices {
            let encoding = self.encodings.get(&tile.key).expect("a tile is encoded before its slots are read");
            pieces.extend([text.slice(0, next_row..*row), encoding.to_array().slice(0, features.clone())]);
            next_row = row + features.len();
        }
        pieces.push(text.slice(0, next_row..embedded.count()));
        Tokens::new(Array::concatenate(&pieces, 0))
    }

    /// The prompt's last token has no successor to score.
    fn score(&self, chunk: &Chunk, rows: &Range<usize>, hidden: &Tokens) -> Option<Vec<Scores>> {
        let top = chunk.prompt_logprobs?;
        let successors = chunk.prompt.tokens.iter().copied().skip(chunk.start + 1);
        let (rows, targets): (Vec<usize>, Vec<TokenId>) = rows.clone().zip(successors).unzip();
        let blocks = rows.chunks(SCORED_ROWS).zip(targets.chunks(SCORED_ROWS)).map(|(rows, targets)| {
            let logits = self.loaded.model.logits(self.ops, &self.ops.select_rows(hidden, rows));
            Scores::new(self.ops, &logits, &self.ops.upload(targets, &[targets.len()]), top)
        });
        Some(blocks.collect())
    }
}

fn splices_of(chunk: &Chunk, first_row: usize) -> Vec<Splice<'_>> {
    let (end, mut splices) = (chunk.start + chunk.input.token_count(), Vec::new());
    for tile in &chunk.prompt.tiles {
        let mut first_feature = 0;
        for slot in &tile.slots {
            let inside = slot.start.max(chunk.start)..slot.end.min(end);
            if !inside.is_empty() {
                let first = first_feature + inside.start - slot.start;
                splices.push(Splice {
                    row: first_row + inside.start - chunk.start,
                    tile,
                    features: first..first + inside.len(),
                });
            }
            first_feature += slot.len();
        }
    }
    splices
}
