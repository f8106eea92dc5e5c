//! Drafting with the checkpoint's multi-token prediction head.
//!
//! Entry `i` of the head's layer of the KV cache is made from the model's hidden state at token `i`, and token `i + 1`.
//! Hidden states are not kept, so every step writes its entries once it has sampled. After the first guess, the head's
//! own output stands in for the model's, in entries that the verifying step then overwrites.

use std::collections::HashMap;

use tailrace_engine::DraftRow;
use tailrace_mlx::Array;
use tailrace_models::{MtpHead, VisionTower};
use tailrace_ops::{Batch, BatchSequence, HiddenStates, KvCache, Ops, Token};
use tailrace_types::{Chunk, SequenceId};

use super::Guesses;
use crate::{forward::LastSampled, positions::positions};

/// What a forward pass leaves for the head.
pub(crate) struct HeadInput {
    hidden: HiddenStates,
    sequences: Vec<BatchSequence>,
    positions: Vec<[i32; 3]>,
    next_tokens: Vec<Token>,
    sampled_rows: Vec<usize>,
}

#[derive(Default)]
pub(crate) struct HeadDrafter {
    /// The first half's output, for each row that the last step sampled.
    attended: Option<HiddenStates>,
    /// The output of the last guess, and each sequence's row of it.
    guessed: Option<(HiddenStates, HashMap<SequenceId, usize>)>,
}

impl HeadInput {
    /// `hidden` has every row of the batch.
    pub fn new(hidden: HiddenStates, chunks: &[Chunk], batch: &Batch<'_>, sampled_rows: &[usize]) -> Self {
        let mut next_tokens = Vec::new();
        for (chunk, sequence) in chunks.iter().zip(&batch.sequences) {
            next_tokens.extend(&batch.tokens[sequence.rows.clone()][1..]);
            // It is not at hand when a preempted reply is computed again in chunks. One wrong entry costs little.
            let following = chunk.prompt.tokens.get(chunk.start + chunk.token_count());
            next_tokens.push(Token::Id(following.copied().unwrap_or(0)));
        }
        for (index, &row) in sampled_rows.iter().enumerate() {
            next_tokens[row] = Token::Sampled(index);
        }
        let sequences = batch.sequences.clone();
        Self { hidden, sequences, positions: batch.positions.clone(), next_tokens, sampled_rows: sampled_rows.into() }
    }
}

impl HeadDrafter {
    /// Writes the entries of a step, whose `sampled` tokens may still be on their way.
    ///
    /// On CUDA its few kernels are launched while the step runs. As a graph, they would overwrite what that step keeps.
    pub fn follow(
        &mut self,
        ops: &Ops,
        head: &MtpHead,
        cache: &mut KvCache,
        input: HeadInput,
        sampled: Option<&Array>,
    ) {
        let HeadInput { hidden, sequences, positions, next_tokens, sampled_rows } = input;
        let mut batch =
            Batch { sequences, positions, tokens: next_tokens, last_sampled: sampled.cloned(), ..Batch::new(cache) };
        let attend =
            |batch: &mut Batch<'_>| ops.select_rows(&head.attend(ops, &head.input(ops, &hidden), batch), &sampled_rows);
        *self = Self { attended: Some(ops.step(&mut batch, attend)), guessed: None };
    }

    /// The rows all have as many drafts. A sequence that the last step did not sample for gets no guess.
    pub fn guess(
        &mut self,
        ops: &Ops,
        (head, tower): (&MtpHead, Option<&VisionTower>),
        cache: &mut KvCache,
        last_sampled: &LastSampled,
        rows: &[DraftRow<'_>],
    ) -> Option<Guesses> {
        let is_first = rows.first()?.chunk.drafts.is_empty();
        let (states, places) = match is_first {
            true => (self.attended.as_ref()?, &last_sampled.rows),
            false => self.guessed.as_ref().map(|(states, places)| (states, places))?,
        };
        let place = |(index, row): (usize, &DraftRow<'_>)| Some((index, *places.get(&row.chunk.sequence)?));
        let (indices, selected): (Vec<_>, Vec<_>) = rows.iter().enumerate().filter_map(place).unzip();
        if indices.is_empty() {
            return None;
        }
        let mut states = ops.select_rows(states, &selected);
        let mut batch = Batch::new(cache);
        if !is_first {
            for (row, chunk) in indices.iter().map(|&index| rows[index].chunk).enumerate() {
                let before = chunk.drafts.len() - 1;
                batch.sequences.push(BatchSequence {
                    id: chunk.sequence,
                    rows: row..row + 1,
                    kv_len: chunk.kv_len() + before,
                    tables: chunk.tables.clone(),
                    recurrent: chunk.recurrent,
                    adapter: chunk.prompt.adapter,
                    ..BatchSequence::default()
                });
                batch.tokens.push(Token::Id(chunk.drafts[before]));
                batch.positions.push(positions(chunk, tower)[before]);
            }
            states = ops.step(&mut batch, |batch| head.attend(ops, &states, batch));
        }
        let (hidden, logits) = head.guess(ops, &states, &mut batch);
        let sequences = indices.iter().map(|&index| rows[index].chunk.sequence);
        self.guessed = Some((hidden, sequences.zip(0..).collect()));
        Some(Guesses { rows: indices, logits })
    }
}
