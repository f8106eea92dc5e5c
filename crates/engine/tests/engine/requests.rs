//! Submitting, streaming, cancelling, and failures that touch one request.

use std::sync::Arc;

use tailrace_engine::{
    Config, Health, StepError,
    testing::{Next, config},
};
use tailrace_types::{
    CacheMiss, Constraint, EngineError, Event, FinishReason, MissReason, Overflow, Request, Sampled, TokenId, Usage,
};

use crate::{ODD, collect, counting, request, stalling, submit};

#[tokio::test]
async fn a_request_streams_progress_tokens_and_usage() {
    let engine = counting(|| Next::Nothing).start(Config { prefill_chunk_size: 2, ..config() });
    let mut stream = submit(&engine, Request { stop_tokens: vec![5], ..request(&[1, 2, 3], 9) });
    let mut events = Vec::new();
    while let Some(event) = stream.recv().await {
        events.push(event);
    }
    let cache_miss = Some(CacheMiss { reason: MissReason::Cold, at_token: 0 });
    let usage = |completion_tokens| Usage { prompt_tokens: 3, completion_tokens, cache_miss, ..Usage::default() };
    let expected = [
        Event::Progress { computed: 2, total: 3 },
        Event::Progress { computed: 3, total: 3 },
        Event::Token(Sampled { token: 4, logprobs: None }, usage(1)),
        Event::Token(Sampled { token: 5, logprobs: None }, usage(2)),
        Event::Finished(FinishReason::Stop, usage(2)),
    ];
    assert_eq!(events, expected);
    assert!(stream.queue_time().is_some());
    let stats = engine.stats();
    assert_eq!((stats.running, stats.waiting, stats.prompt_tokens, stats.generated_tokens), (0, 0, 3, 2));
    assert_eq!((stats.prefix_cache_bytes, stats.memory.weights), (64 * 1024, 1 << 20));
}

#[test]
fn a_batch_with_one_bad_prompt_is_refused_whole() {
    let engine = counting(|| Next::Nothing).start(config());
    let refusal = |tokens: &[TokenId]| engine.submit(vec![request(&[1], 1), request(tokens, 1)]).unwrap_err();
    assert_eq!(refusal(&[]), EngineError::EmptyPrompt);
    let overflow = Overflow { prompt_tokens: 4096, exact: true, limit: 4096, memory: None };
    assert_eq!(refusal(&[1; 4096]), EngineError::ContextExceeded(overflow));
    assert_eq!(refusal(&[1, 1 << 16]), EngineError::UnknownToken { id: 1 << 16, vocab_size: 1 << 16 });
    assert_eq!(engine.limits().unwrap().max_prompt_tokens(), 4095);
    assert_eq!(collect(submit(&engine, request(&[7, 7], 1))).0, [8]);
    assert_eq!(engine.stats().prompt_tokens, 2);
}

#[test]
fn a_full_queue_refuses_and_dropping_a_stream_cancels() {
    let (runner, gate, stalled) = stalling();
    let engine = runner.with_max_sequences(1).start(Config { max_queue: 1, ..config() });
    let running = submit(&engine, request(&[ODD], 1000));
    stalled.recv().unwrap();
    let queued = submit(&engine, request(&[1], 1000));
    assert_eq!(engine.submit(vec![request(&[2], 1)]).unwrap_err(), EngineError::QueueFull { waiting: 1 });
    assert_eq!((engine.stats().running, engine.stats().waiting), (1, 1));

    drop((running, queued));
    assert_eq!((engine.stats().running, engine.stats().waiting), (0, 0));
    let next = submit(&engine, request(&[2], 1));
    gate.open();
    assert_eq!(collect(next).0, [3]);
    assert_eq!(engine.stats().generated_tokens, 4 + 1);
}

#[test]
fn a_request_that_hangs_up_during_a_long_step_is_freed_at_once() {
    let (runner, gate, stalled) = stalling();
    let engine = runner.start(config());
    let _running = submit(&engine, request(&[ODD], 8));
    stalled.recv().unwrap();
    let abandoned = request(&[5], 1);
    let prompt = Arc::downgrade(&abandoned.prompt);
    let [before, abandoned, after] = [request(&[1], 1), abandoned, request(&[8], 1)].map(|it| submit(&engine, it));
    drop(abandoned);
    let holders = prompt.strong_count();
    gate.open();
    assert_eq!(holders, 0);
    assert_eq!([before, after].map(|stream| collect(stream).0), [[2], [9]]);
}

#[test]
fn a_reader_that_never_reads_holds_nobody_up() {
    let engine = counting(|| Next::Nothing).with_max_sequences(1).start(config());
    let unread = submit(&engine, request(&[1], 2000));
    assert_eq!(collect(submit(&engine, request(&[5], 1))).0, [6]);
    assert_eq!(collect(unread).0, (2..2002).collect::<Vec<_>>());
}

#[test]
fn a_failed_step_or_draw_ends_only_the_request_at_fault() {
    let faults = [Next::Fail(StepError::Failed("bad shape".into())), Next::Nothing];
    for (fault, asynchronous) in faults.iter().flat_map(|fault| [(fault.clone(), false), (fault.clone(), true)]) {
        let mut runner = counting(move || fault.clone());
        runner.asynchronous = asynchronous;
        let engine = runner.start(config());
        let streams = engine.submit(vec![request(&[10], 8), request(&[ODD, 20], 8), request(&[30], 8)]).unwrap();
        let replies: Vec<_> = streams.into_iter().map(collect).collect();
        assert_eq!(replies[0], ((11..19).collect(), Ok(FinishReason::Length)));
        assert!(matches!(&replies[1], (tokens, Err(EngineError::Failed(_))) if *tokens == [21, 22, 23]));
        assert_eq!(replies[2], ((31..39).collect(), Ok(FinishReason::Length)));
        assert_eq!(engine.health(), Health::Ready);
    }
}

/// Allows only twice the last token, until that outgrows its mask.
#[derive(Debug)]
struct Doubling {
    last: TokenId,
    panics: bool,
}

impl Constraint for Doubling {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        let mask = 1u32.checked_shl(self.last * 2);
        assert!(mask.is_some() || !self.panics);
        mask.map(|mask| Some(vec![mask])).ok_or("out of tokens".into())
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        assert_eq!(token, self.last * 2, "each token is accepted once, in order");
        self.last = token;
        Ok(())
    }
}

#[test]
fn a_constraint_sees_every_token_despite_look_ahead_and_a_retry_and_fails_alone() {
    for (panics, cause) in [(false, "out of tokens"), (true, "the output constraint panicked")] {
        let mut faults = vec![Next::Fail(StepError::Failed("once".into()))];
        let mut runner = counting(move || faults.pop().unwrap_or(Next::Token(4)));
        runner.asynchronous = true;
        let engine = runner.start(config());
        let constrained = Request { constraint: Some(Box::new(Doubling { last: 1, panics })), ..request(&[50], 9) };
        let mut streams = engine.submit(vec![constrained, request(&[ODD, 0], 6)]).unwrap();
        assert_eq!(collect(streams.remove(0)), (vec![2, 4, 8, 16], Err(EngineError::Constraint(cause.into()))));
        assert_eq!(collect(streams.remove(0)), ((1..7).collect(), Ok(FinishReason::Length)));
    }
}
