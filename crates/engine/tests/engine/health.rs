//! Loading, stalling, dying and shutting down.

use std::{sync::mpsc, thread, time::Duration};

use tailrace_engine::{
    Config, Engine, Health, StepError,
    testing::{FakeRunner, Gate, Next, config},
};
use tailrace_types::{EngineError, FinishReason};

use crate::{ODD, collect, counting, request, stalling, submit};

fn unavailable<T>(reason: impl ToString) -> Result<T, EngineError> {
    Err(EngineError::Unavailable(reason.to_string()))
}

#[tokio::test]
async fn requests_are_refused_until_the_model_has_loaded() {
    let gate = Gate::default();
    let held = gate.clone();
    let engine = Engine::start(config(), move || {
        held.wait();
        Ok(Box::new(counting(|| Next::Nothing)))
    });
    assert_eq!((engine.health(), engine.info()), (Health::Loading, None));
    assert_eq!(engine.submit(vec![request(&[1], 1)]).map(drop), unavailable(Health::Loading));
    gate.open();
    assert_eq!(engine.ready().await, Ok(()));
    assert_eq!((engine.info().unwrap().context_length, engine.stats().kv_cache_budget), (4096, 1 << 30));
}

#[tokio::test]
async fn a_failed_load_or_a_bad_setting_is_the_reason_of_death() {
    let engine = Engine::start(config(), || Err("no such model".into()));
    assert_eq!(engine.ready().await, unavailable("no such model"));
    assert_eq!(engine.dead().await, "no such model");

    let engine = Engine::start(Config { prefill_chunk_size: 0, ..config() }, || Err("never loaded".into()));
    assert_eq!(engine.dead().await, "prefill_chunk_size must be at least 1");
}

#[test]
fn a_panic_or_a_lost_device_fails_running_and_waiting_requests() {
    for (fault, reason) in [
        (Next::Panic, "the worker panicked: the script asked for a panic"),
        (Next::Fail(StepError::DeviceLost("unplugged".into())), "the device was lost: unplugged"),
    ] {
        let engine = counting(move || fault.clone()).with_max_sequences(1).start(config());
        for stream in engine.submit(vec![request(&[ODD], 9), request(&[1], 9)]).unwrap() {
            assert_eq!(collect(stream).1, unavailable(reason));
        }
        assert_eq!(engine.health(), Health::Dead(reason.into()));
        assert_eq!(engine.submit(vec![request(&[1], 1)]).map(drop), unavailable(reason));
    }
}

#[test]
fn a_stall_fails_open_requests_and_the_engine_recovers_when_it_ends() {
    let (runner, gate, stalled) = stalling();
    let engine = runner.with_max_sequences(1).start(Config { stall_timeout: Duration::from_millis(500), ..config() });
    for stream in engine.submit(vec![request(&[ODD], 9), request(&[1], 9)]).unwrap() {
        assert_eq!(collect(stream).1, unavailable(Health::Stuck));
    }
    stalled.recv().unwrap();
    assert_eq!(engine.submit(vec![request(&[1], 1)]).map(drop), unavailable(Health::Stuck));

    gate.open();
    while engine.health() == Health::Stuck {
        thread::sleep(Duration::from_millis(1));
    }
    // Being idle is not a stall.
    thread::sleep(Duration::from_millis(600));
    assert_eq!(collect(submit(&engine, request(&[1], 2))), (vec![2, 3], Ok(FinishReason::Length)));
}

#[test]
fn shutdown_does_not_wait_for_a_stuck_worker() {
    let (runner, gate, stalled) = stalling();
    let engine = runner.start(Config { stall_timeout: Duration::from_millis(500), ..config() });
    let stream = submit(&engine, request(&[ODD], 9));
    stalled.recv().unwrap();
    engine.shutdown();
    assert_eq!(collect(stream).1, unavailable(Health::Stuck));
    gate.open();
}

/// A runner, and a channel that closes when it is dropped.
fn watched() -> (FakeRunner, mpsc::Receiver<()>) {
    let (alive, watch) = mpsc::channel();
    let runner = FakeRunner::replying(move |_| {
        let _owned = &alive;
        vec![1]
    });
    (runner, watch)
}

#[test]
fn shutdown_fails_open_requests_and_drops_the_model() {
    let (runner, watch) = watched();
    let engine = runner.start(Config { max_kv_size: Some(64), ..config() });
    let stream = submit(&engine, request(&[1], usize::MAX));
    engine.shutdown();
    assert_eq!(watch.try_recv(), Err(mpsc::TryRecvError::Disconnected));
    assert_eq!(collect(stream).1, unavailable("the engine was shut down"));
}

#[test]
fn the_worker_outlives_its_handles_only_until_the_last_stream_is_gone() {
    let (runner, watch) = watched();
    let stream = submit(&runner.start(config()), request(&[1], 500));
    assert_eq!(collect(stream), (vec![1; 500], Ok(FinishReason::Length)));
    assert_eq!(watch.recv(), Err(mpsc::RecvError));
}
