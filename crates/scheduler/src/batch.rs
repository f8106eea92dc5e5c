//! Spends a step's token budget: on decoding sequences first, then on prefills and their tiles.

use std::ops::Range;

use tailrace_types::{Chunk, Input, SequenceId};

use crate::{
    scheduler::Scheduler,
    step::{PlanBuilder, ScheduledChunk, Turn, tiles_within},
};

impl Scheduler {
    pub(crate) fn fill_batch(&mut self, turn: Turn, builder: &mut PlanBuilder) {
        let ready =
            self.running().filter(|(_, it)| turn.includes(it) && it.wanted_room().is_some() && !it.needs_trim());
        let (decoding, prefilling): (Vec<_>, Vec<_>) =
            ready.map(|(id, _)| id).partition(|id| self.sequences[id].is_decoding());
        let decoded: usize = decoding.into_iter().map(|id| self.push_chunk(id, 1, builder)).sum();

        // However many streams there are, prompts advance.
        let whole = self.limits.config.prefill_chunk_size.saturating_sub(decoded).max(1);
        let mut budget = whole;
        builder.record.only_decodes = decoded > 0 && prefilling.is_empty();
        for id in self.prefill_order(prefilling) {
            if budget == 0 {
                break;
            }
            let may_overspend = budget == whole;
            if self.encode_tiles(id, &mut budget, may_overspend, builder) && budget > 0 {
                budget = budget.saturating_sub(self.push_chunk(id, budget, builder));
            }
        }
    }

    /// Shortest first, so that a short prompt does not wait for a long one; but the oldest leads every other step.
    fn prefill_order(&mut self, mut ids: Vec<SequenceId>) -> Vec<SequenceId> {
        let Some(&oldest) = ids.first() else { return ids };
        ids.sort_by_key(|id| (!(self.oldest_overtaken && *id == oldest), self.sequences[id].remaining()));
        self.oldest_overtaken = ids[0] != oldest;
        ids
    }

    /// The tokens of a sequence's next chunk. It ends at a trim, and where a recurrent state must be saved.
    ///
    /// It stops before an image that it may not cut, or if it begins with that image, goes over the budget.
    fn next_span(&self, id: SequenceId, budget: usize) -> Range<usize> {
        let sequence = &self.sequences[&id];
        let running = sequence.running.as_ref().expect("the sequence is running");
        let start = running.num_computed_tokens;
        let uncut = sequence.uncut(start + budget.min(sequence.remaining()));
        let end = if uncut.start > start { uncut.start } else { uncut.end }
            .min(sequence.history.window.next_trim(running.trims));
        let mark = running.marks.iter().find(|mark| **mark > start && running.allocation.slot().is_some());
        start..mark.map_or(end, |mark| end.min(*mark))
    }

    /// Encodes as many of the next chunk's tiles as the budget pays for. True once none is missing.
    ///
    /// The chunk waits for all of them, because one long chunk is cheaper than a short one for each tile.
    fn encode_tiles(
        &mut self,
        id: SequenceId,
        budget: &mut usize,
        mut may_overspend: bool,
        builder: &mut PlanBuilder,
    ) -> bool {
        let span = self.next_span(id, *budget);
        for tile in tiles_within(&self.sequences[&id].prompt().tiles, &span) {
            if self.cache.encodings.is_encoded(tile.key) {
                continue;
            }
            let cost = tile.features() * self.limits.model.tokens_per_feature;
            if cost > *budget && !may_overspend {
                return false;
            }
            may_overspend = false;
            *budget = budget.saturating_sub(cost);
            self.cache.encodings.encode(tile, &mut self.cache.allocator.actions);
            builder.record.involved.insert(id);
            builder.record.encoded.extend(tile.slots.first().map(|slot| (id, slot.start)));
        }
        true
    }

    /// Returns how many tokens the chunk has. Blocks may be short for some, or for all.
    fn push_chunk(&mut self, id: SequenceId, budget: usize, builder: &mut PlanBuilder) -> usize {
        let mut span = self.next_span(id, budget);
        let sequence = self.sequences.get_mut(&id).expect("the sequence is running");
        let target = span.start + sequence.remaining();
        let running = sequence.running.as_mut().expect("the sequence is running");
        let trimmed = sequence.history.window.trimmed(running.trims);
        let room =
            self.cache.allocator.allocate_up_to(&mut running.allocation, span.end - trimmed.len()) + trimmed.len();
        if room < span.end {
            span.end = sequence.uncut(room).start;
        }
        if span.is_empty() {
            return 0;
        }
        let history = &sequence.history;
        let running = sequence.running.as_mut().expect("the sequence is running");
        let allocation = &mut running.allocation;
        if allocation.slot().is_some() {
            let entries = span.start - trimmed.len();
            running.marks.retain(|mark| *mark != span.start || self.cache.allocator.snapshot(allocation, entries));
        }
        running.num_computed_tokens = span.end;

        let sample = span.end == target && sequence.reply_limit > 0;
        sequence.samples_in_flight += usize::from(sample);
        let lacks_logprobs = span.start.max(sequence.reported) < span.end.min(history.prompt.tokens.len() - 1);
        let prompt_logprobs = sequence.prompt_logprobs.filter(|_| lacks_logprobs);
        let is_known = span.end <= history.len();
        builder.chunks.push(Chunk {
            sequence: id,
            tables: allocation.tables().clone(),
            recurrent: allocation.slot(),
            prompt: history.prompt.clone(),
            start: span.start,
            trimmed,
            is_short: history.short_limit().is_some(),
            input: if is_known { Input::Tokens(history.tokens(span.clone()).collect()) } else { Input::LastSampled },
            drafts: Vec::new(),
            sample,
            prompt_logprobs,
        });
        builder.record.chunks.push(ScheduledChunk {
            sequence: id,
            tokens: span.clone(),
            drafts: Vec::new(),
            sampled_rows: usize::from(sample),
            has_prompt_logprobs: prompt_logprobs.is_some(),
        });
        builder.record.involved.insert(id);
        span.len()
    }
}
