//! The worker thread's loop: it loads models, gives those with work equal time, and drops those that have stopped.

use std::{
    cell::RefCell,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use super::control::{Control, Job, Load, SHUT_DOWN, State, Status};
use crate::{Health, Served, StepError};

/// A load gives way for this long, or for one step if that is longer, and then goes on for as long again.
const TURN_BESIDE_LOAD: Duration = Duration::from_millis(10);
/// How often an idle model that is stopping is asked whether it has finished.
const STOPPING_POLL: Duration = Duration::from_millis(20);

thread_local! {
    /// The other models, while this thread loads one.
    static BESIDE_LOAD: RefCell<Option<Turns>> = const { RefCell::new(None) };
}

/// Lets the other models take steps, if this thread is a worker that is loading one and it is their turn.
///
/// Loading stays on the worker because a model cannot leave the thread that made it, and because MLX work on another
/// thread would break a CUDA graph's capture.
pub fn give_way() {
    let Some(mut turns) = BESIDE_LOAD.take() else { return };
    let start = Instant::now();
    if start >= turns.load_runs_until {
        while turns.take_turn(true) && start.elapsed() < TURN_BESIDE_LOAD {}
        turns.rest(&mut turns.control.lock());
        turns.load_runs_until = Instant::now() + start.elapsed();
    }
    BESIDE_LOAD.set(Some(turns));
}

pub(super) fn run(control: &Arc<Control>, release_memory: fn()) {
    let mut turns = Turns {
        control: control.clone(),
        release_memory,
        models: Vec::new(),
        clock: Duration::ZERO,
        load_runs_until: Instant::now(),
        has_job: false,
    };
    while !matches!(*control.health.borrow(), Health::Dead(_)) {
        if turns.take_turn(false) && !turns.has_job {
            continue;
        }
        match turns.next_job() {
            Some(Job::Load(status, load)) => turns = turns.load(status, load),
            Some(Job::Call(call)) => drop(caught(call)),
            None => {}
        }
    }
    // Their closures hold channels on which others wait.
    let jobs = std::mem::take(&mut control.lock().jobs);
    drop(jobs);
}

struct Turns {
    control: Arc<Control>,
    release_memory: fn(),
    models: Vec<Resident>,
    /// The time that the last model to take a turn had had. A model that wakes starts from here, so rest earns nothing.
    clock: Duration,
    load_runs_until: Instant,
    has_job: bool,
}

struct Resident {
    served: Box<dyn Served>,
    status: Arc<Status>,
    time: Duration,
    is_awake: bool,
}

impl Resident {
    /// One that is stopping goes first, since a load may be about to need its memory.
    fn rank(&self) -> (bool, Duration) {
        (!self.status.is_stopping.load(Relaxed), self.time)
    }
}

impl Turns {
    /// Steps one model. False if all are idle.
    fn take_turn(&mut self, is_loading: bool) -> bool {
        self.check_in();
        let awake = || self.models.iter().enumerate().filter(|(_, model)| model.is_awake);
        let Some((index, _)) = awake().min_by_key(|(_, model)| model.rank()) else { return false };
        let is_contended = is_loading || self.has_job || awake().count() > 1;
        let model = &mut self.models[index];
        self.clock = self.clock.max(model.time);
        let start = Instant::now();
        let outcome = caught(|| match model.status.is_stopping.load(Relaxed) && model.served.stop() {
            true => Err(StepError::Fatal(SHUT_DOWN.into())),
            false => model.served.step(is_contended),
        });
        model.time += start.elapsed();
        match outcome.unwrap_or_else(|panic| Err(StepError::Fatal(panic))) {
            Ok(had_work) => model.is_awake = had_work,
            Err(error) => self.remove(index, &error),
        }
        true
    }

    /// Shows the watchdog that the thread lives, and takes the news.
    fn check_in(&mut self) {
        let mut state = self.control.lock();
        if state.heartbeat.replace(Instant::now()).is_none() {
            self.control.notify();
        }
        if *self.control.health.borrow() == Health::Stuck {
            self.control.set_thread_health(&mut state, Health::Ready);
        }
        self.has_job = !state.jobs.is_empty();
        if std::mem::take(&mut state.has_news) {
            for model in &mut self.models {
                model.is_awake = true;
                model.time = model.time.max(self.clock);
            }
        }
    }

    /// Neither sleeping nor loading is a stall.
    fn rest(&self, state: &mut State) {
        state.heartbeat = None;
        if self.control.health() == Health::Stuck {
            self.control.set_thread_health(state, Health::Ready);
        }
    }

    /// Sleeps until there is a job or news.
    fn next_job(&self) -> Option<Job> {
        let mut state = self.control.lock();
        self.rest(&mut state);
        if state.is_closing && self.models.is_empty() && !matches!(self.control.health(), Health::Dead(_)) {
            self.control.set_thread_health(&mut state, Health::Dead(SHUT_DOWN.into()));
        }
        if matches!(self.control.health(), Health::Dead(_)) {
            return None;
        }
        while state.jobs.is_empty() && !state.has_news {
            if self.models.iter().any(|model| model.status.is_stopping.load(Relaxed)) {
                state = self.control.wait_for(state, STOPPING_POLL);
                state.has_news = true;
            } else {
                state = self.control.wait(state);
            }
        }
        state.jobs.pop_front()
    }

    fn load(self, status: Arc<Status>, load: Load) -> Self {
        BESIDE_LOAD.set(Some(self));
        let loaded = if status.is_stopping.load(Relaxed) { Err(SHUT_DOWN.into()) } else { caught(load).flatten() };
        let mut turns = BESIDE_LOAD.take().expect("`give_way` puts the models back");
        let health = match loaded {
            Ok(served) => {
                turns.models.push(Resident { served, status: status.clone(), time: turns.clock, is_awake: true });
                Health::Ready
            }
            Err(reason) => {
                (turns.release_memory)();
                Health::Dead(reason)
            }
        };
        let mut state = turns.control.lock();
        // Another model may have lost the device meanwhile.
        if status.health() == Health::Loading {
            turns.control.set_health(&mut state, &status, health);
        }
        state.has_news = true;
        drop(state);
        turns
    }

    /// The death is reported first, because dropping a model on a lost device may hang.
    fn remove(&mut self, index: usize, error: &StepError) {
        let Resident { served, status, .. } = self.models.remove(index);
        let health = Health::Dead(error.to_string());
        let mut state = self.control.lock();
        if matches!(error, StepError::DeviceLost(_)) {
            self.control.set_thread_health(&mut state, health);
            drop(state);
            return self.models.clear();
        }
        self.control.set_health(&mut state, &status, health);
        // The others report the device's memory, which is about to change.
        state.has_news = true;
        drop(state);
        _ = caught(|| drop(served));
        (self.release_memory)();
    }
}

/// A panic ends one model, and not the thread.
fn caught<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        format!("the worker panicked: {}", message.unwrap_or("no message"))
    })
}
