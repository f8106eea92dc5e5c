//! A small model that drafts.
//!
//! Its KV cache has the same blocks as its target's, so it needs no allocator, and shares the prefixes that the target
//! does. It runs only when asked for a guess, and then first catches up. To know from where, it notes what each entry
//! was computed from; so copies, trims, preemptions and rejected drafts need no word to it.

use std::{collections::HashMap, ops::Range};

use anyhow::Result;
use tailrace_engine::{DraftRow, give_way};
use tailrace_models::{Checkpoint, LanguageModel, LoadedModel, load};
use tailrace_ops::{Batch, BatchSequence, Form, GraphKind, HiddenStates, KvCache, Ops, Token};
use tailrace_types::{BLOCK_SIZE, BlockId, Chunk, PoolSize, SequenceId, SlotId};

use super::{
    Guesses,
    entries::{Entries, PrefixHash},
    plan::{DRAFT_GRAPH_ROWS, DRAFT_SLOTS, draft_options, unwindowed},
};
use crate::{MemoryPlan, Settings};

pub(crate) struct DraftModel {
    loaded: LoadedModel,
    kv: KvCache,
    /// What each block's entries were computed from.
    written: HashMap<BlockId, [PrefixHash; BLOCK_SIZE]>,
    /// Of the sequences in the latest batch, so that a pass hashes only their new tokens.
    entries: HashMap<SequenceId, Entries>,
    /// Least recently used first. Empty unless the model has recurrent layers.
    slots: Vec<Slot>,
    /// The most tokens that it catches up with for one step.
    budget: usize,
    /// The most rows of a step that is replayed as a CUDA graph.
    graph_rows: usize,
    most_sequences: usize,
    is_ruined: bool,
}

struct Slot {
    id: SlotId,
    sequence: Option<SequenceId>,
    /// The state is the one after this many entries, the last of which has this hash.
    after: Option<(usize, PrefixHash)>,
}

/// The entries of a sequence that one step computes.
struct Span<'a> {
    chunk: &'a Chunk,
    entries: &'a Entries,
    range: Range<usize>,
}

impl DraftModel {
    pub fn load(checkpoint: &Checkpoint, settings: &Settings, ops: &Ops, plan: &MemoryPlan) -> Result<Self> {
        let loaded = load(checkpoint, ops, &draft_options(settings))?;
        let size =
            PoolSize { full_blocks: plan.pool_size().full_blocks, recurrent_slots: DRAFT_SLOTS, ..PoolSize::default() };
        let kv =
            tailrace_mlx::catch(|| KvCache::new(ops, &unwindowed(loaded.model.spec()), settings.kv_format(), size))?;
        let slots = if kv.spec().can_rewind() { 0 } else { DRAFT_SLOTS as SlotId };
        let most_sequences = if slots > 0 { DRAFT_SLOTS } else { size.full_blocks }.min(size.full_blocks);
        let slots = (0..slots).map(|id| Slot { id, sequence: None, after: None }).collect();
        Ok(Self {
            loaded,
            kv,
            written: HashMap::new(),
            entries: HashMap::new(),
            slots,
            budget: settings.prefill_chunk_size,
            graph_rows: ops.graph_sizes(GraphKind::Decode, DRAFT_GRAPH_ROWS).first().copied().unwrap_or(0),
            most_sequences: most_sequences.min(plan.demand.max_sequences),
            is_ruined: false,
        })
    }

    /// Runs a step of each size that has a CUDA graph. It must come before any guess, whose entries it would overwrite.
    pub fn capture_graphs(&mut self, ops: &Ops) {
        let decodes = ops.graph_sizes(GraphKind::Decode, self.graph_rows.min(self.most_sequences));
        let ragged = ops.graph_sizes(GraphKind::Ragged, self.graph_rows);
        for lengths in ragged.into_iter().map(|rows| vec![rows]).chain(decodes.into_iter().map(|rows| vec![1; rows])) {
            let mut sequences = BatchSequence::fresh(&lengths);
            sequences.iter_mut().zip(&self.slots).for_each(|(sequence, slot)| sequence.recurrent = Some(slot.id));
            let rows = lengths.iter().sum();
            let tokens = vec![Token::Id(0); rows];
            let mut batch = Batch { sequences, tokens, positions: vec![[0; 3]; rows], ..Batch::new(&mut self.kv) };
            logits_by_graph(ops, self.loaded.model.as_ref(), &mut batch);
            give_way();
        }
    }

    pub fn untouched_bytes(&self) -> usize {
        self.kv.untouched_bytes()
    }

    pub fn forget(&mut self, ops: &Ops) {
        self.written.clear();
        self.slots.iter_mut().for_each(|slot| slot.after = None);
        // Its arrays are outputs of the lazy graph that failed. A tuned form's are sound, and keep their CUDA graphs.
        self.is_ruined = ops.form() == Form::Portable;
    }

    pub fn guess(&mut self, ops: &Ops, rows: &[DraftRow<'_>]) -> Option<Guesses> {
        if std::mem::take(&mut self.is_ruined) {
            self.kv.clear();
        }
        if !self.slots.is_empty() && rows.len() > self.slots.len() {
            return None;
        }
        let mut all = std::mem::take(&mut self.entries);
        if rows.iter().all(|row| row.chunk.drafts.is_empty()) {
            all.retain(|&sequence, _| rows.iter().any(|row| row.chunk.sequence == sequence));
        }
        for row in rows {
            all.entry(row.chunk.sequence).or_default().follow(row, self.loaded.model.spec().vocab_size);
        }
        let mut budget = self.budget;
        let mut indices = Vec::new();
        let mut spans = Vec::new();
        for (index, &DraftRow { chunk, .. }) in rows.iter().enumerate() {
            let entries = &all[&chunk.sequence];
            let mut start = self.resume(chunk, entries);
            let kv_len = chunk.kv_len();
            // Earlier blocks may be shared with another row, and two must not write one in the same step.
            if start < kv_len.saturating_sub(1).max(kv_len - kv_len % BLOCK_SIZE) {
                let end = kv_len.min(start + budget);
                if start < end {
                    self.run(ops, &[Span { chunk, entries, range: start..end }], false);
                }
                budget -= end - start;
                if end < kv_len {
                    continue;
                }
                start = end;
            }
            indices.push(index);
            spans.push(Span { chunk, entries, range: start..entries.tokens.len() });
        }
        let guesses = (!spans.is_empty()).then(|| Guesses { rows: indices, logits: self.run(ops, &spans, true) });
        self.entries = all;
        guesses
    }

    /// The first entry that must be computed. The last always is, for its logits.
    fn resume(&mut self, chunk: &Chunk, entries: &Entries) -> usize {
        let last = entries.tokens.len() - 1;
        let blocks = entries.hashes[..last].chunks(BLOCK_SIZE).zip(chunk.tables.full.iter());
        let mut valid = 0;
        for (wanted, block) in blocks {
            let same = match self.written.get(block) {
                Some(held) if held == wanted => BLOCK_SIZE,
                held => held.into_iter().flatten().zip(wanted).take_while(|(a, b)| a == b).count(),
            };
            valid += same;
            if same < BLOCK_SIZE {
                break;
            }
        }
        if self.slots.is_empty() {
            return valid;
        }
        let sequence = Some(chunk.sequence);
        let slot = self.slots.remove(self.slots.iter().position(|slot| slot.sequence == sequence).unwrap_or(0));
        let after = slot.after.filter(|&(count, hash)| count <= valid && entries.hashes[count - 1] == hash);
        if after.is_none() {
            self.kv.reset(slot.id);
        }
        self.slots.push(Slot { sequence, after, ..slot });
        after.map_or(0, |(count, _)| count)
    }

    /// Returns the logits after each span, if they are wanted.
    fn run(&mut self, ops: &Ops, spans: &[Span<'_>], wants_logits: bool) -> HiddenStates {
        let mut batch = Batch::new(&mut self.kv);
        for Span { chunk, entries: Entries { tokens, hashes, .. }, range: span } in spans {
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
        let model = self.loaded.model.as_ref();
        if batch.token_count() <= self.graph_rows {
            return ops.select_rows(&logits_by_graph(ops, model, &mut batch), &last_rows);
        }
        ops.step(&mut batch, |batch| {
            let hidden = model.forward(ops, model.embed(ops, batch), batch, Some(&last_rows));
            if wants_logits { model.logits(ops, &hidden) } else { hidden }
        })
    }
}

/// Of every row, since a graph cannot tell which are wanted. The rest cost less than launching each op would.
fn logits_by_graph(ops: &Ops, model: &dyn LanguageModel, batch: &mut Batch<'_>) -> HiddenStates {
    batch.allow_cuda_graph = true;
    ops.step(batch, |batch| model.logits(ops, &model.forward(ops, model.embed(ops, batch), batch, None)))
}
