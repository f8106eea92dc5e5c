//! What the scheduler remembers of a step between planning and committing it.

use std::{collections::BTreeSet, ops::Range};

use tailrace_kv_cache::Digest;
use tailrace_types::{Action, BLOCK_SIZE, Chunk, LayerGroup, NO_BLOCK, Plan, SequenceId, Tile, TileKey, TokenId, Unit};

use crate::sequence::Sequence;

const GROUPS: [LayerGroup; 2] = [LayerGroup::Full, LayerGroup::Sliding];

/// Whom a step is for.
#[derive(Debug, Clone, Copy)]
pub(crate) enum Turn {
    Everyone,
    /// The suspects of one number.
    Suspects(SequenceId),
    /// The running sequences that are not suspects, so that they do not freeze during the search.
    Others,
}

impl Turn {
    pub fn includes(self, sequence: &Sequence) -> bool {
        match self {
            Self::Suspects(number) => sequence.suspect == Some(number),
            Self::Everyone | Self::Others => sequence.suspect.is_none(),
        }
    }

    pub fn admits(self, sequence: &Sequence) -> bool {
        self.includes(sequence) && !matches!(self, Self::Others)
    }
}

/// A step being planned. Its actions gather in the allocator.
#[derive(Debug, Default)]
pub(crate) struct PlanBuilder {
    pub chunks: Vec<Chunk>,
    pub started: Vec<SequenceId>,
    pub record: StepRecord,
}

#[derive(Debug, Default)]
pub(crate) struct StepRecord {
    pub chunks: Vec<ScheduledChunk>,
    /// For each tile that is encoded, its sequence and the position of its first token.
    pub encoded: Vec<(SequenceId, usize)>,
    pub only_decodes: bool,
    /// Blocks were set aside for drafts, though none may have come of it.
    pub tried_drafts: bool,
    /// The key and size of each export.
    pub exports: Vec<(Digest, usize)>,
    /// The sequences for which the step does anything, any of which could make it fail.
    pub involved: BTreeSet<SequenceId>,
    /// What a failure would ruin.
    pub written: Vec<Unit>,
    pub tiles: BTreeSet<TileKey>,
}

#[derive(Debug)]
pub(crate) struct ScheduledChunk {
    pub sequence: SequenceId,
    pub tokens: Range<usize>,
    pub drafts: Vec<TokenId>,
    pub sampled_rows: usize,
    pub has_prompt_logprobs: bool,
}

impl StepRecord {
    pub fn note_written(&mut self, plan: &Plan) {
        for action in &plan.actions {
            match action {
                Action::Copy { to: unit, .. } | Action::Import { unit, .. } => self.written.push(*unit),
                Action::ResetRecurrent { slot } => self.written.push(Unit::Recurrent(*slot)),
                Action::Trim(trim) => {
                    for group in GROUPS {
                        let blocks = trim.to.of(group).iter().filter(|block| **block != NO_BLOCK);
                        self.written.extend(blocks.map(|block| Unit::Block(group, *block)));
                    }
                }
                Action::Encode { tile } => drop(self.tiles.insert(tile.key)),
                Action::Export { .. } | Action::FreeEncoding { .. } => {}
            }
        }
        for (index, chunk) in plan.chunks.iter().enumerate() {
            self.note_entries_written(chunk);
            self.written.extend(chunk.recurrent.map(Unit::Recurrent));
            self.tiles.extend(tiles_within(&chunk.prompt.tiles, &self.chunks[index].tokens).map(|tile| tile.key));
        }
    }

    pub fn note_entries_written(&mut self, chunk: &Chunk) {
        let indices = chunk.kv_len() / BLOCK_SIZE..(chunk.kv_len() + chunk.token_count()).div_ceil(BLOCK_SIZE);
        for group in GROUPS {
            let blocks = chunk.tables.of(group).get(indices.clone()).unwrap_or_default();
            self.written.extend(blocks.iter().map(|block| Unit::Block(group, *block)));
        }
    }
}

pub(crate) fn tiles_within<'a>(tiles: &'a [Tile], tokens: &'a Range<usize>) -> impl Iterator<Item = &'a Tile> {
    tiles.iter().filter(|tile| tile.slots.iter().any(|slot| slot.start < tokens.end && tokens.start < slot.end))
}
