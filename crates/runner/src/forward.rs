//! Packing a plan's chunks into one batch, and running the model over it.

use std::{collections::HashMap, ops::Range};

use tailrace_mlx::Array;
use tailrace_models::LoadedModel;
use tailrace_ops::{Batch, BatchSequence, HiddenStates, KvCache, Ops, Token, Uncommitted};
use tailrace_types::{Chunk, Input, SequenceId, TileKey, TokenId};

use crate::{
    drafting::HeadInput,
    logprobs::DeviceLogprobs,
    positions::{image_tokens, positions},
};

/// A prompt's logits are made this many rows at a time, since all of a chunk's could outweigh the model.
pub(crate) const LOGPROB_ROWS: usize = 16;

/// The tokens of the step before, which may still be on their way.
pub(crate) struct LastSampled {
    pub tokens: Array,
    /// Which of them comes next in each sequence.
    pub rows: HashMap<SequenceId, usize>,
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
    /// One row for each sampled position, if there are any.
    pub logits: Option<HiddenStates>,
    pub sampling: Vec<SamplingChunk>,
    /// For each chunk that asked, its logprobs, `LOGPROB_ROWS` rows at a time.
    pub prompt_logprobs: Vec<Vec<DeviceLogprobs>>,
    pub uncommitted: Uncommitted,
    pub head_input: Option<HeadInput>,
}

/// A chunk that samples.
pub(crate) struct SamplingChunk {
    pub sequence: SequenceId,
    /// Its first row of the logits. One more follows for each draft.
    pub row: usize,
    pub drafts: Vec<TokenId>,
}

impl Forward<'_> {
    pub fn run(&self, chunks: &[Chunk], cache: &mut KvCache) -> ForwardOutput {
        let ops = self.ops;
        let model = &self.loaded.model;
        let mut batch = self.pack(chunks, cache);
        let rows: Vec<Range<usize>> = batch.sequences.iter().map(|sequence| sequence.rows.clone()).collect();
        let mut sampling = Vec::new();
        let mut sampled_rows = Vec::new();
        for (chunk, rows) in chunks.iter().zip(&rows).filter(|(chunk, _)| chunk.sample) {
            sampling.push(SamplingChunk {
                sequence: chunk.sequence,
                row: sampled_rows.len(),
                drafts: chunk.drafts.clone(),
            });
            sampled_rows.extend(rows.end - chunk.sampled_rows()..rows.end);
        }
        let samples_every_row = sampled_rows.len() == batch.token_count();
        let wants_prompt_logprobs = chunks.iter().any(|chunk| chunk.prompt_logprobs.is_some());
        let splices = self.splices(chunks, &rows);
        let only_decodes = samples_every_row && !wants_prompt_logprobs;
        batch.allow_cuda_graph = only_decodes && splices.is_empty() && self.loaded.offload.is_none();

        let has_head = model.mtp_head().is_some();
        let needs_every_row = wants_prompt_logprobs || has_head;
        let mut prompt_logprobs = Vec::new();
        let logits = ops.step(&mut batch, |batch| {
            let x = spliced(model.embed(ops, batch), &splices);
            let mut hidden =
                model.forward(ops, x, batch, (!samples_every_row && !needs_every_row).then_some(&sampled_rows));
            if needs_every_row {
                batch.hidden_states = has_head.then(|| hidden.clone());
                let of_chunks =
                    chunks.iter().zip(&rows).filter_map(|(chunk, rows)| self.prompt_logprobs(chunk, rows, &hidden));
                prompt_logprobs = of_chunks.collect();
                hidden = ops.select_rows(&hidden, &sampled_rows);
            }
            if sampled_rows.is_empty() { hidden } else { model.logits(ops, &hidden) }
        });
        let head_input = batch.hidden_states.take().map(|hidden| HeadInput::new(hidden, chunks, &batch, &sampled_rows));
        let logits = (!sampled_rows.is_empty()).then_some(logits);
        ForwardOutput { logits, sampling, prompt_logprobs, uncommitted: batch.uncommitted, head_input }
    }

    fn pack<'a>(&self, chunks: &[Chunk], cache: &'a mut KvCache) -> Batch<'a> {
        let mut batch = Batch::new(cache);
        for chunk in chunks {
            let has_drafts = !chunk.drafts.is_empty();
            assert!(!has_drafts || chunk.sample && chunk.prompt_logprobs.is_none(), "drafts are only for sampling");
            match &chunk.input {
                Input::Tokens(tokens) => batch.tokens.extend(tokens.iter().copied().map(Token::Id)),
                Input::LastSampled => {
                    let last = self.last_sampled.expect("a step follows the one that sampled its token");
                    let row = last.rows.get(&chunk.sequence).expect("the step before sampled for this sequence");
                    batch.tokens.push(Token::Sampled(*row));
                    batch.last_sampled = Some(last.tokens.clone());
                }
            }
            batch.tokens.extend(chunk.drafts.iter().copied().map(Token::Id));
            let images = image_tokens(&chunk.prompt, chunk.start..chunk.start + chunk.token_count());
            if let Some(pad) = self.loaded.model.spec().pad_token {
                for token in images.iter().flat_map(|image| image.tokens.clone()) {
                    batch.tokens[batch.positions.len() + token - chunk.start] = Token::Id(pad);
                }
            }
            let entry = |token: usize| token - chunk.trimmed.len();
            batch.sequences.push(BatchSequence {
                id: chunk.sequence,
                rows: batch.positions.len()..batch.tokens.len(),
                kv_len: chunk.kv_len(),
                tables: chunk.tables.clone(),
                recurrent: chunk.recurrent,
                has_drafts,
                adapter: chunk.prompt.adapter,
                images: images.iter().map(|image| entry(image.tokens.start)..entry(image.tokens.end)).collect(),
            });
            batch.positions.extend(positions(chunk, self.loaded.tower.as_ref()));
        }
        batch
    }

    /// The first row of each run of image tokens, and the features that stand in for their embeddings.
    fn splices(&self, chunks: &[Chunk], rows: &[Range<usize>]) -> Vec<(usize, Array)> {
        let mut splices = Vec::new();
        for (chunk, rows) in chunks.iter().zip(rows) {
            for image in image_tokens(&chunk.prompt, chunk.start..chunk.start + rows.len()) {
                let encoding =
                    self.encodings.get(&image.tile.key).expect("a tile is encoded before its slots are read");
                let row = rows.start + image.tokens.start - chunk.start;
                splices.push((row, encoding.to_array().slice(0, image.features)));
            }
        }
        splices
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

fn spliced(embedded: HiddenStates, splices: &[(usize, Array)]) -> HiddenStates {
    if splices.is_empty() {
        return embedded;
    }
    let mut text = embedded.to_array();
    // Text has zeros where an image has deepstack features.
    let deepstack = splices[0].1.dim(1) - embedded.width();
    if deepstack > 0 {
        text = Array::concatenate(&[text, Array::zeros(&[embedded.count(), deepstack], embedded.dtype())], 1);
    }
    let mut pieces = Vec::new();
    let mut next_row = 0;
    for (row, features) in splices {
        pieces.extend([text.slice(0, next_row..*row), features.clone()]);
        next_row = row + features.dim(0);
    }
    pieces.push(text.slice(0, next_row..embedded.count()));
    HiddenStates::new(Array::concatenate(&pieces, 0))
}
