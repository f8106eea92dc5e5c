//! Several models on one worker.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use tailrace_engine::{
    Engine, Health, StepError, Worker, give_way,
    testing::{FakeRunner, Next, config},
};
use tailrace_types::{EngineError, FinishReason};

use crate::{ODD, collect, counting, request, stalling, submit};

fn worker() -> Worker {
    Worker::start(config().stall_timeout, || {})
}

fn plain() -> FakeRunner {
    counting(|| Next::Nothing)
}

#[track_caller]
fn answers(engine: &Engine) {
    assert_eq!(collect(submit(engine, request(&[1], 3))), (vec![2, 3, 4], Ok(FinishReason::Length)));
}

#[test]
fn a_model_streams_while_another_loads() {
    let worker = worker();
    let loaded = plain().start_on(&worker, config());
    let is_read = Arc::new(AtomicBool::new(false));
    let watched = is_read.clone();
    let loading = Engine::start_on(&worker, config(), None, move || {
        while !watched.load(SeqCst) {
            give_way();
        }
        Ok(Box::new(plain()))
    });
    answers(&loaded);
    assert_eq!(loading.health(), Health::Loading);
    is_read.store(true, SeqCst);
    loading.blocking_ready().unwrap();
    answers(&loading);
}

#[test]
fn a_model_with_short_steps_gets_more_of_them() {
    let worker = worker();
    let mut slow = plain();
    slow.step_time = Duration::from_millis(50);
    slow.asynchronous = true;
    let slow = slow.start_on(&worker, config());
    let quick = plain().start_on(&worker, config());
    let _long = submit(&slow, request(&[1], 1000));
    assert_eq!(collect(submit(&quick, request(&[1], 500))).0.len(), 500);
    assert!(slow.stats().generated_tokens < 100);
}

#[test]
fn a_failed_load_a_panic_or_an_unload_ends_one_model_and_frees_its_memory() {
    static RELEASES: AtomicUsize = AtomicUsize::new(0);
    let worker = Worker::start(Duration::ZERO, || _ = RELEASES.fetch_add(1, SeqCst));
    let survivor = plain().start_on(&worker, config());
    let unloadable = Engine::start_on(&worker, config(), None, || Err("no such file".into()));
    assert_eq!(unloadable.blocking_ready(), Err(EngineError::Unavailable("no such file".into())));
    let panicking = counting(|| Next::Panic).start_on(&worker, config());
    assert!(collect(submit(&panicking, request(&[ODD], 9))).1.is_err());
    drop(plain().start_on(&worker, config()));
    answers(&survivor);
    while worker.call(|| RELEASES.load(SeqCst)) != Some(3) {}
    assert_eq!(worker.health(), Health::Ready);
}

#[test]
fn a_lost_device_ends_every_model() {
    let worker = worker();
    let bystander = plain().start_on(&worker, config());
    let engine = counting(|| Next::Fail(StepError::DeviceLost("unplugged".into()))).start_on(&worker, config());
    assert!(collect(submit(&engine, request(&[ODD], 9))).1.is_err());
    let late = Engine::start_on(&worker, config(), None, || Ok(Box::new(plain())));
    let dead = Health::Dead("the device was lost: unplugged".into());
    assert_eq!([bystander.health(), late.health(), worker.health()], [dead.clone(), dead.clone(), dead]);
    assert_eq!(worker.call(|| 1), None);
}

#[test]
fn a_stall_in_one_model_fails_the_requests_of_another() {
    let worker = Worker::start(Duration::from_millis(500), || {});
    let (runner, gate, stalled) = stalling();
    let bystander = plain().start_on(&worker, config());
    let _stream = submit(&runner.start_on(&worker, config()), request(&[ODD], 9));
    stalled.recv().unwrap();
    let outcome = bystander.submit(vec![request(&[1], 1)]).and_then(|mut streams| collect(streams.remove(0)).1);
    assert_eq!(outcome, Err(EngineError::Unavailable(Health::Stuck.to_string())));
    gate.open();
    worker.call(|| ());
    answers(&bystander);
}
