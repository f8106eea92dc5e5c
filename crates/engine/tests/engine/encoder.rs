//! An encoder's queue, on a runner that echoes each input's first token.

use std::{
    pin::Pin,
    sync::mpsc,
    task::{Context, Waker},
    time::Duration,
};

use tailrace_engine::{BatchSize, EncoderEngine, EncoderRunner, MemoryUse, StepError, Worker};
use tailrace_types::{EncoderInfo, EncoderInput, EncoderTask, EngineError, TokenId};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

const GIVES_NAN: TokenId = 98;
const FAILS: TokenId = 99;

/// It reports each batch as it starts, and waits to be let go on.
struct Echo {
    batch: Vec<TokenId>,
    started: UnboundedSender<Vec<TokenId>>,
    gate: mpsc::Receiver<()>,
}

impl EncoderRunner for Echo {
    fn info(&self) -> &EncoderInfo {
        &EncoderInfo { task: EncoderTask::Embed, vocab_size: 100, max_tokens: 20, dimensions: 1, is_normalized: false }
    }

    fn batch_size(&self) -> BatchSize {
        BatchSize { tokens: 8, inputs: 3 }
    }

    fn start(&mut self, inputs: &[&EncoderInput]) -> Result<(), StepError> {
        self.batch = inputs.iter().map(|input| input.tokens[0]).collect();
        self.started.send(self.batch.clone()).ok();
        self.gate.recv().ok();
        Ok(())
    }

    fn advance(&mut self, _: bool) -> Result<Option<Vec<Vec<f32>>>, StepError> {
        if self.batch.contains(&FAILS) {
            return Err(StepError::Failed("out of memory".into()));
        }
        Ok(Some(self.batch.iter().map(|&id| vec![if id == GIVES_NAN { f32::NAN } else { id as f32 }]).collect()))
    }

    fn memory(&self) -> MemoryUse {
        MemoryUse::default()
    }
}

/// Dropping the sender opens the gate for good.
fn start(max_requests: usize) -> (EncoderEngine, UnboundedReceiver<Vec<TokenId>>, mpsc::Sender<()>) {
    let (started, batches) = unbounded_channel();
    let (opener, gate) = mpsc::channel();
    let runner = Echo { batch: Vec::new(), started, gate };
    let engine = EncoderEngine::start(&Worker::start(Duration::ZERO, || {}), max_requests, || Ok(Box::new(runner)));
    engine.lease().blocking_ready().unwrap();
    (engine, batches, opener)
}

type Pending<'a> = Pin<Box<dyn Future<Output = Result<Vec<f32>, EngineError>> + 'a>>;

/// Queues inputs, each given as its token and its length, while the gate is shut.
fn submit<'a>(engine: &'a EncoderEngine, inputs: &[(TokenId, usize)]) -> Pending<'a> {
    let inputs = inputs.iter().map(|&(id, length)| EncoderInput { tokens: vec![id; length], ..Default::default() });
    let outputs = engine.encode(inputs.collect());
    let mut pending: Pending = Box::pin(async { Ok(outputs.await?.concat()) });
    assert!(pending.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    pending
}

fn drain(batches: &mut UnboundedReceiver<Vec<TokenId>>) -> Vec<Vec<TokenId>> {
    std::iter::from_fn(|| batches.try_recv().ok()).collect()
}

#[tokio::test]
async fn requests_share_batches_and_none_waits_for_the_end_of_another() {
    let (engine, mut batches, gate) = start(8);
    let large = submit(&engine, &[1, 2, 3, 4, 5, 6, 7].map(|id| (id, 2)));
    assert_eq!(batches.recv().await.unwrap(), [1, 2, 3]);
    let small = submit(&engine, &[(10, 1)]);
    let long = submit(&engine, &[(20, 15)]);
    drop(gate);
    assert_eq!(large.await.unwrap(), [1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    assert_eq!(small.await.unwrap(), [10.0]);
    assert_eq!(long.await.unwrap(), [20.0]);
    assert_eq!(drain(&mut batches), [vec![4, 10, 5], vec![20], vec![6, 7]]);
    assert_eq!(engine.stats().prompt_tokens, 30);
}

#[tokio::test]
async fn a_full_queue_refuses_and_a_dropped_request_is_not_finished() {
    let (engine, mut batches, gate) = start(2);
    let dropped = submit(&engine, &[(1, 8), (2, 8), (3, 8)]);
    batches.recv().await.unwrap();
    let kept = submit(&engine, &[(4, 8), (5, 8)]);
    assert_eq!(engine.encode(Vec::new()).await, Err(EngineError::QueueFull { waiting: 1 }));
    drop(dropped);
    drop(gate);
    assert_eq!(kept.await.unwrap(), [4.0, 5.0]);
    assert_eq!(drain(&mut batches), [[4], [5]]);
}

#[tokio::test]
async fn a_failure_spares_the_other_requests() {
    let (engine, mut batches, gate) = start(8);
    let failing = submit(&engine, &[(FAILS, 1)]);
    batches.recv().await.unwrap();
    let not_a_number = submit(&engine, &[(GIVES_NAN, 1)]);
    let beside_it = submit(&engine, &[(1, 1)]);
    drop(gate);
    assert_eq!(failing.await, Err(EngineError::Failed("out of memory".into())));
    assert!(not_a_number.await.unwrap_err().to_string().contains("not a number"));
    assert_eq!(beside_it.await.unwrap(), [1.0]);
    assert_eq!(drain(&mut batches), [[GIVES_NAN, 1]]);
}
