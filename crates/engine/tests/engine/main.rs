//! The engine's threads and channels, on the scripted runner.

mod encoder;
mod health;
mod requests;
mod sharing;
mod speculation;

use std::sync::{Arc, mpsc};

use tailrace_engine::{
    Engine, EventStream,
    testing::{FakeRunner, Gate, Next},
};
use tailrace_types::{EngineError, Event, FinishReason, Request, TokenId};

/// A prompt that starts with this token makes `counting` misbehave.
const ODD: TokenId = 999;

fn request(tokens: &[TokenId], max_tokens: usize) -> Request {
    Request { prompt: Arc::new(tokens.to_vec().into()), max_tokens: Some(max_tokens), ..Request::default() }
}

fn submit(engine: &Engine, request: Request) -> EventStream {
    engine.submit(vec![request]).unwrap().remove(0)
}

/// Counts up from the prompt's last token, but does `odd` in place of the fourth token of an `ODD` prompt.
fn counting(mut odd: impl FnMut() -> Next + Send + 'static) -> FakeRunner {
    FakeRunner::new(move |row| match (row.prompt.first(), row.generated.len()) {
        (Some(&ODD), 3) => odd(),
        (_, count) => Next::Token(row.prompt.last().unwrap_or(&0) + 1 + count as TokenId),
    })
}

/// A runner that stalls on an `ODD` prompt, the gate that lets it go, and word that it has stalled.
fn stalling() -> (FakeRunner, Gate, mpsc::Receiver<()>) {
    let (gate, (tell, stalled)) = (Gate::default(), mpsc::channel());
    let held = gate.clone();
    let runner = counting(move || {
        tell.send(()).ok();
        Next::Stall(held.clone(), 0)
    });
    (runner, gate, stalled)
}

fn collect(mut stream: EventStream) -> (Vec<TokenId>, Result<FinishReason, EngineError>) {
    let mut tokens = Vec::new();
    let end = loop {
        match stream.blocking_recv().expect("the stream has a last event") {
            Event::Token(sampled, _) => tokens.push(sampled.token),
            Event::Finished(reason, _) => break Ok(reason),
            Event::Failed(error) => break Err(error),
            Event::Progress { .. } | Event::PromptLogprobs(_) => {}
        }
    };
    assert_eq!(stream.blocking_recv(), None);
    (tokens, end)
}
