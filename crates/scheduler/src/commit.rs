//! Turns a finished step into events.

use tailrace_types::{EngineError, Event, FinishReason, Logprobs, Sampled, SequenceId, StepOutput};

use crate::{scheduler::Scheduler, sequence::Sequence, step::ScheduledChunk};

impl Scheduler {
    /// Records the oldest step in flight.
    pub fn commit(&mut self, output: StepOutput) -> Vec<(SequenceId, Event)> {
        let record = self.in_flight.pop_front().expect("a step is in flight");
        let mut sampled = output.sampled.into_iter();
        let mut prompt_logprobs = output.prompt_logprobs.into_iter();
        let mut events = Vec::new();
        // A chunk waits for all of its tiles, which on a CPU can take most of the prefill's time.
        for (id, position) in record.encoded {
            if let Some(sequence) = self.sequences.get_mut(&id).filter(|sequence| !sequence.ended) {
                report_progress(sequence, position, &mut |event| events.push((id, event)));
            }
        }
        for chunk in record.chunks {
            let rows = sampled.by_ref().take(chunk.sampled_rows).collect();
            let logprobs = chunk.has_prompt_logprobs.then(|| prompt_logprobs.next()).flatten();
            self.commit_chunk(&chunk, rows, logprobs, &mut |event| events.push((chunk.sequence, event)));
        }
        record.involved.into_iter().for_each(|id| self.release_if_done(id));
        if let Some(disk) = &mut self.cache.disk {
            disk.write(record.exports, output.exported);
        }
        self.cache.enforce_budget();
        events
    }

    fn commit_chunk(
        &mut self,
        chunk: &ScheduledChunk,
        mut rows: Vec<Option<Sampled>>,
        logprobs: Option<Vec<Logprobs>>,
        emit: &mut impl FnMut(Event),
    ) {
        let Some(sequence) = self.sequences.get_mut(&chunk.sequence) else { return };
        let Some(running) = &mut sequence.running else { return };
        let is_accepted = |(row, draft): &(&Option<Sampled>, _)| row.as_ref().map(|row| &row.token) == Some(*draft);
        let accepted = rows.iter().zip(&chunk.drafts).take_while(is_accepted).count();
        rows.truncate(accepted + 1);
        let trimmed = sequence.history.window.trimmed(running.trims).len();
        if !chunk.drafts.is_empty() {
            running.num_computed_tokens += accepted;
            self.cache.allocator.truncate(&mut running.allocation, running.num_computed_tokens - trimmed);
            self.totals.draft_tokens += chunk.drafts.len() as u64;
            sequence.rejected_draft_tokens += chunk.drafts.len() - accepted;
        }
        sequence.samples_in_flight -= chunk.sampled_rows.min(1);

        if !sequence.ended {
            self.totals.trimmed_tokens += trimmed.saturating_sub(sequence.trimmed_tokens) as u64;
            sequence.trimmed_tokens = sequence.trimmed_tokens.max(trimmed);
            report_prompt(sequence, chunk, logprobs, emit);
        }
        for (index, row) in rows.into_iter().enumerate() {
            match row {
                _ if sequence.ended => break,
                Some(sampled) => {
                    self.totals.generated_tokens += 1;
                    self.totals.accepted_draft_tokens += u64::from(index < accepted);
                    sequence.accepted_draft_tokens += usize::from(index < accepted);
                    accept(sequence, sampled, emit);
                }
                None => {
                    let cause = "no token could be sampled: the logits were not numbers, or none was allowed";
                    emit(Event::Failed(EngineError::Failed(cause.into())));
                    self.cache.purge(sequence);
                    self.sequences.remove(&chunk.sequence);
                    return;
                }
            }
        }
        // A step that overran a stop token is part of the history, and so harmless.
        self.cache.advance(sequence, (chunk.tokens.end + accepted).min(sequence.history.len()));
    }
}

/// Reports the prompt tokens that this chunk is the first to compute, and ends a request that asks for no more.
fn report_prompt(
    sequence: &mut Sequence,
    chunk: &ScheduledChunk,
    logprobs: Option<Vec<Logprobs>>,
    emit: &mut impl FnMut(Event),
) {
    let total = sequence.prompt().tokens.len();
    let computed = chunk.tokens.end.min(total);
    if computed > sequence.reported {
        let known = &mut sequence.reported_logprobs;
        let repeated = known.len().saturating_sub(chunk.tokens.start);
        known.extend(logprobs.into_iter().flatten().take(total - 1 - chunk.tokens.start).skip(repeated));
        if known.len() > sequence.reported {
            emit(Event::PromptLogprobs(known[sequence.reported..].to_vec()));
        }
        sequence.reported = computed;
        report_progress(sequence, computed, emit);
    }
    if sequence.reply_limit == 0 && computed == total {
        finish(sequence, FinishReason::Length, emit);
    }
}

fn report_progress(sequence: &mut Sequence, computed: usize, emit: &mut impl FnMut(Event)) {
    if computed > sequence.progress {
        sequence.progress = computed;
        emit(Event::Progress { computed, total: sequence.prompt().tokens.len() });
    }
}

fn accept(sequence: &mut Sequence, sampled: Sampled, emit: &mut impl FnMut(Event)) {
    let stops = sequence.stop_tokens.contains(&sampled.token);
    sequence.history.push(sampled.token);
    sequence.suspect = None;
    emit(Event::Token(sampled, sequence.usage()));
    if stops {
        finish(sequence, FinishReason::Stop, emit);
    } else if sequence.history.generated().len() == sequence.reply_limit {
        finish(sequence, FinishReason::Length, emit);
    }
}

fn finish(sequence: &mut Sequence, reason: FinishReason, emit: &mut impl FnMut(Event)) {
    sequence.ended = true;
    emit(Event::Finished(reason, sequence.usage()));
}
