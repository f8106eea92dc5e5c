//! A small model that drafts.
//!
//! Its KV cache has the same blocks as its target's, so it needs no allocator, and shares the prefixes that the target
//! does. It runs only when asked for a guess, and then first catches up. To know from where, it notes what each entry
//! was computed from; so copies, trims, preemptions and rejected drafts need no word to it.

use std::{collections::HashMap, ops::Range};

use anyhow::Result;
use tailrace_engine::DraftRow;
use tailrace_models::{Checkpoint, LoadedModel, load};
use tailrace_ops::{Batch, BatchSequence, HiddenStates, KvCache, Ops, Token};
use tailrace_types::{BLOCK_SIZE, BlockId, Chunk, PoolSize, SequenceId, SlotId, TokenId};

use super::{
    Guesses,
    plan::{DRAFT_SLOTS, draft_options, unwindowed},
};
use crate::{MemoryPlan, Settings};

/// Of a token and all before it. A collision only spoils a guess.
type PrefixHash = u32;

pub(crate) struct DraftModel {
    loaded: LoadedModel,
    kv: KvCache,
    /// What each block's entries were computed from.
    written: HashMap<BlockId, [PrefixHash; BLOCK_SIZE]>,
    /// Least recently used first. Empty unless the model has recurrent layers.
    slots: Vec<Slot>,
    /// The most tokens that it catches up with for one step.
    budget: usize,
    is_ruined: bool,
}

struct Slot {
    id: SlotId,
    sequence: Option<SequenceId>,
    /// The state is the one after this many entries, the last of which has this hash.
    after: Option<(usize, PrefixHash)>,
}

/// A sequence's entries, its drafts so far included.
struct Entries<'a> {
    chunk: &'a Chunk,
    tokens: Vec<TokenId>,
    hashes: Vec<PrefixHash>,
}

impl DraftModel {
    pub fn load(checkpoint: &Checkpoint, settings: &Settings, ops: &Ops, plan: &MemoryPlan) -> Result<Self> {
        let loaded = load(checkpoint, ops, &draft_options(settings))?;
        let size =
            PoolSize { full_blocks: plan.pool_size().full_blocks, recurrent_slots: DRAFT_SLOTS, ..PoolSize::default() };
        let kv =
            tailrace_mlx::catch(|| KvCache::new(ops, &unwindowed(loaded.model.spec()), settings.kv_format(), size))?;
        let slots = if kv.spec().can_rewind() { 0 } else { DRAFT_SLOTS as SlotId };
        let slots = (0..slots).map(|id| Slot { id, sequence: None, after: None }).collect();
        Ok(Self { loaded, kv, written: HashMap::new(), slots, budget: settings.prefill_chunk_size, is_ruined: false })
    }

    pub fn untouched_bytes(&self) -> usize {
        self.kv.untouched_bytes()
    }

    pub fn forget(&mut self) {
        self.written.clear();
        self.slots.iter_mut().for_each(|slot| slot.after = None);
        self.is_ruined = true;
    }

    pub fn guess(&mut self, ops: &Ops, rows: &[DraftRow<'_>]) -> Option<Guesses> {
        if std::mem::take(&mut self.is_ruined) {
            self.kv.clear();
        }
        if !self.slots.is_empty() && rows.len() > self.slots.len() {
            return None;
        }
        let all: Vec<_> = rows.iter().map(|row| Entries::new(row, self.loaded.model.spec().vocab_size)).collect();
        let mut budget = self.budget;
        let mut indices = Vec::new();
        let mut spans = Vec::new();
        for (index, entries) in all.iter().enumerate() {
            let mut start = self.resume(entries);
            let kv_len = entries.chunk.kv_len();
            // Earlier blocks may be shared with another row, and two must not write one in the same step.
            if start < kv_len.saturating_sub(1).max(kv_len - kv_len % BLOCK_SIZE) {
                let end = kv_len.min(start + budget);
                if start < end {
                    self.run(ops, &[(entries, start..end)], false);
                }
                budget -= end - start;
                if end < kv_len {
                    continue;
                }
                start = end;
            }
            indices.push(index);
            spans.push((entries, start..entries.tokens.len()));
        }
        (!spans.is_empty()).then(|| Guesses { rows: indices, logits: self.run(ops, &spans, true) })
    }

    /// The first entry that must be computed. The last always is, for its logits.
    fn resume(&mut self, entries: &Entries<'_>) -> usize {
        let last = entries.tokens.len() - 1;
        let blocks = entries.hashes[..last].chunks(BLOCK_SIZE).zip(entries.chunk.tables.full.iter());
        let mut valid = 0;
        for (wanted, block) in blocks {
            let same =
                self.written.get(block).map_or(0, |held| held.iter().zip(wanted).take_while(|(a, b)| a == b).count());
            valid += same;
            if same < BLOCK_SIZE {
                break;
            }
        }
        if self.slots.is_empty() {
            return valid;
        }
        let sequence = Some(entries.chunk.sequence);
        let slot = self.slots.remove(self.slots.iter().position(|slot| slot.sequence == sequence).unwrap_or(0));
        let after = slot.after.filter(|&(count, hash)| count <= valid && entries.hashes[count - 1] == hash);
        if after.is_none() {
            self.kv.reset(slot.id);
        }
        self.slots.push(Slot { sequence, after, ..slot });
        after.map_or(0, |(count, _)| count)
    }

    /// Returns the logits after each span, if they are wanted.
    fn run(&mut self, ops: &Ops, spans: &[(&Entries<'_>, Range<usize>)], wants_logits: bool) -> HiddenStates {
        let mut batch = Batch::new(&mut self.kv);
        for (Entries { chunk, tokens, hashes }, span) in spans {
            // A recurrent state stays after the known tokens, so each pass goes over all the guesses again.
            let has_drafts = span.end > chunk.kv_len() + 1;
            let mut slot = self.slots.iter_mut().find(|slot| slot.sequence == Some(chunk.sequence));
            if let Some(slot) = slot.as_mut().filter(|_| !has_drafts) {
                slot.after = Some((span.end, hashes[span.end - 1]));
            }
            batch.sequences.push(BatchSequence {
                id: chunk.sequence,
                rows: batch.tokens.len()..batch.tokens.len() + span.len(),
                kv_len: span.start,
                tables: chunk.tables.clone(),
                recurrent: slot.map(|slot| slot.id),
                has_drafts,
                ..BatchSequence::default()
            });
            batch.tokens.extend(tokens[span.clone()].iter().copied().map(Token::Id));
            batch.positions.extend(span.clone().map(|entry| [entry as i32; 3]));
            for entry in span.clone() {
                let block = self.written.entry(chunk.tables.full[entry / BLOCK_SIZE]).or_insert([0; BLOCK_SIZE]);
                block[entry % BLOCK_SIZE] = hashes[entry];
            }
        }
        let last_rows: Vec<_> = batch.sequences.iter().filter(|_| wants_logits).map(|it| it.rows.end - 1).collect();
        let model = &self.loaded.model;
        ops.step(&mut batch, |batch| {
            let hidden = model.forward(ops, model.embed(ops, batch), batch, Some(&last_rows));
            if wants_logits { model.logits(ops, &hidden) } else { hidden }
        })
    }
}

impl<'a> Entries<'a> {
    /// An image is so many placeholder tokens to it, and a token that it lacks is token zero.
    fn new(row: &DraftRow<'a>, vocab_size: usize) -> Self {
        let mut tokens = [row.next.prompt, row.next.generated].concat();
        if !row.chunk.trimmed.is_empty() {
            tokens.drain(row.chunk.trimmed.clone());
        }
        tokens.iter_mut().filter(|token| **token as usize >= vocab_size).for_each(|token| *token = 0);
        let extend = |hash: &mut u64, &token: &TokenId| {
            *hash = (hash.rotate_left(29) ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
            // Zero stands for an entry that was never written.
            Some((*hash >> 32) as PrefixHash | 1)
        };
        Self { chunk: row.chunk, hashes: tokens.iter().scan(u64::MAX, extend).collect(), tokens }
    }
}
