//! Packing a plan's chunks into one batch, and running the model over it.

use std::{collections::HashMap, ops::Range};

use tailrace_mlx::Array;
use tailrace_models::{KvCache, LoadedModel};
use tailrace_ops::{Batch, BatchSequence, HiddenStates, Ops, Token};
use tailrace_types::{Chunk, Input, StateId, Tile, TileKey, TokenId};

use crate::logprobs::DeviceLogprobs;

/// A prompt's logits are made this many rows at a time, since all of a chunk's could outweigh the model.
pub(crate) const LOGPROB_ROWS: usize = 16;

/// The tokens of the step before, which may still be on their way.
pub(crate) struct LastSampled {
    pub tokens: Array,
    pub cache_ids: Vec<StateId>,
}

pub(crate) struct Forward<'a> {
    pub ops: &'a Ops,
    pub loaded: &'a LoadedModel,
    pub encodings: &'a HashMap<TileKey, HiddenStates>,
    pub last_sampled: Option<&'a LastSampled>,
}

/// A step whose tokens have yet to be sampled.
#[derive(Default)]
pub(crate) struct ForwardOutput {
    /// One row for each of `kv_caches`, if there are any.
    pub logits: Option<HiddenStates>,
    pub cache_ids: Vec<StateId>,
    /// For each chunk that asked, its logprobs, `LOGPROB_ROWS` rows at a time.
    pub prompt_logprobs: Vec<Vec<DeviceLogprobs>>,
}

/// Rows of the batch that take rows of a tile's encoding instead of an embedding.
struct Splice<'a> {
    row: usize,
    tile: &'a Tile,
    features: Range<usize>,
}

impl Forward<'_> {
    /// `kv_caches` are the chunks' own, in the same order.
    pub fn run(&self, chunks: &[Chunk], kv_caches: Vec<&mut KvCache>) -> ForwardOutput {
        let ops = self.ops;
        let model = &self.loaded.model;
        let (mut batch, splices) = self.pack(chunks, kv_caches);
        let rows: Vec<Range<usize>> = batch.sequences.iter().map(|sequence| sequence.rows.clone()).collect();
        let sampling = || chunks.iter().zip(&rows).filter(|(chunk, _)| chunk.sample);
        let sampled_rows: Vec<usize> = sampling().map(|(_, rows)| rows.end - 1).collect();
        let samples_every_row = sampled_rows.len() == batch.token_count();
        let wants_prompt_logprobs = chunks.iter().any(|chunk| chunk.prompt_logprobs.is_some());
        batch.allow_cuda_graph =
            samples_every_row && !wants_prompt_logprobs && splices.is_empty() && self.loaded.offload.is_none();

        let mut prompt_logprobs = Vec::new();
        let logits = ops.step(&mut batch, |batch| {
            let x = self.spliced(model.embed(ops, batch), &splices);
            let mut hidden =
                model.forward(ops, x, batch, (!samples_every_row && !wants_prompt_logprobs).then_some(&sampled_rows));
            if wants_prompt_logprobs {
                let of_chunks =
                    chunks.iter().zip(&rows).filter_map(|(chunk, rows)| self.prompt_logprobs(chunk, rows, &hidden));
                prompt_logprobs = of_chunks.collect();
                hidden = ops.select_rows(&hidden, &sampled_rows);
            }
            if sampled_rows.is_empty() { hidden } else { model.logits(ops, &hidden) }
        });
        let cache_ids = sampling().map(|(chunk, _)| chunk.state).collect();
        ForwardOutput { logits: (!sampled_rows.is_empty()).then_some(logits), cache_ids, prompt_logprobs }
    }

    fn pack<'a>(&self, chunks: &'a [Chunk], kv_caches: Vec<&'a mut KvCache>) -> (Batch<'a>, Vec<Splice<'a>>) {
        let mut batch = Batch::default();
        let mut splices = Vec::new();
        for (chunk, kv_cache) in chunks.iter().zip(kv_caches) {
            let first_row = batch.token_count();
            let kv_len = kv_cache.kv_len();
            let count = chunk.input.token_count();
            match &chunk.input {
                Input::Tokens(tokens) => batch.tokens.extend(tokens.iter().copied().map(Token::Id)),
                Input::LastSampled => {
                    let last = self.last_sampled.expect("a step follows the one that sampled its token");
                    let row = last.cache_ids.iter().position(|&id| id == chunk.state);
                    batch.tokens.push(Token::Sampled(row.expect("the step before sampled for this sequence")));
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
                let position = kv_cache.advance(advance);
                batch.positions.push(offsets.map(|offset| position + offset));
            }
            splices.extend(own_splices);
            batch.sequences.push(BatchSequence {
                rows: first_row..first_row + count,
                kv_len,
                layers: kv_cache.layers(),
            });
        }
        (batch, splices)
    }

    fn spliced(&self, embedded: HiddenStates, splices: &[Splice<'_>]) -> HiddenStates {
        if splices.is_empty() {
            return embedded;
        }
        let text = embedded.to_array();
        let mut pieces = Vec::new();
        let mut next_row = 0;
        for Splice { row, tile, features } in splices {
            let encoding = self.encodings.get(&tile.key).expect("a tile is encoded before its slots are read");
            pieces.extend([text.slice(0, next_row..*row), encoding.to_array().slice(0, features.clone())]);
            next_row = row + features.len();
        }
        pieces.push(text.slice(0, next_row..embedded.count()));
        HiddenStates::new(Array::concatenate(&pieces, 0))
    }

    /// The prompt's last token has no next token, and so no logprob.
    fn prompt_logprobs(
        &self,
        chunk: &Chunk,
        rows: &Range<usize>,
        hidden: &HiddenStates,
    ) -> Option<Vec<DeviceLogprobs>> {
        let top = chunk.prompt_logprobs?;
        let successors = chunk.prompt.tokens.iter().copied().skip(chunk.start + 1);
        let (rows, targets): (Vec<usize>, Vec<TokenId>) = rows.clone().zip(successors).unzip();
        let blocks = rows.chunks(LOGPROB_ROWS).zip(targets.chunks(LOGPROB_ROWS)).map(|(rows, targets)| {
            let logits = self.loaded.model.logits(self.ops, &self.ops.select_rows(hidden, rows));
            DeviceLogprobs::new(self.ops, &logits, &self.ops.upload(targets, &[targets.len()]), top)
        });
        Some(blocks.collect())
    }
}

fn splices_of(chunk: &Chunk, first_row: usize) -> Vec<Splice<'_>> {
    let end = chunk.start + chunk.input.token_count();
    let mut splices = Vec::new();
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
