//! Steps a compiled grammar within bounds of time and memory, since every stream waits while it does.

use std::{
    io,
    sync::{Arc, Mutex, PoisonError, Weak, mpsc},
    thread,
    time::{Duration, Instant},
};

use llguidance::{CancellationHandle, Matcher, toktrie::SimpleVob};
use tailrace_types::TokenId;

use super::{
    budget::thread_time,
    refusal::{WHAT_TO_CUT, reason, too_complex},
};

/// The CPU time that a request's masks may take in an average step. Each choice gets a share, within these bounds.
const TIME_PER_STEP: Duration = Duration::from_millis(200);
const LEAST_SHARE: Duration = Duration::from_millis(2);
const GREATEST_SHARE: Duration = Duration::from_millis(20);
/// How far a request may run ahead of that.
const BURST: Duration = Duration::from_secs(1);
/// By the wall clock. A mask that is still running then is interrupted.
const DEADLINE: Duration = Duration::from_secs(2);
/// The lexer keeps all that it derives, and llguidance limits only what one mask may add.
const MAX_LEXER_FUEL: u64 = 20_000_000;
/// Guesses spend the same allowance, so they stop at this fraction of it, and never use up a grammar that could finish.
const SHARE_FOR_GUESSES: u32 = 8;
/// More than a step's drafts can spell.
const MOST_FORCED_BYTES: usize = 256;

/// Clones share the lexer, and so they share one allowance.
#[derive(Clone)]
pub(crate) struct BoundedMatcher {
    matcher: Matcher,
    allowance: Arc<Mutex<Allowance>>,
    timer: Timer,
}

#[derive(Default)]
struct Allowance {
    /// The time taken beyond the masks' shares, less what quicker masks have since paid back.
    debt: Duration,
    lexer_fuel: u64,
}

impl BoundedMatcher {
    pub(super) fn new(matcher: Matcher, timer: Timer) -> Self {
        Self { matcher: matcher.into_cancellable(), allowance: Arc::default(), timer }
    }

    pub fn mask(&mut self) -> Result<SimpleVob, String> {
        let choices = Arc::strong_count(&self.allowance) as u32;
        let share = (TIME_PER_STEP / choices).clamp(LEAST_SHARE, GREATEST_SHARE);
        let mask = self.timed(share, |matcher| matcher.compute_mask_or_eos().map_err(reason))?;
        let mut allowance = self.allowance.lock().unwrap_or_else(PoisonError::into_inner);
        allowance.lexer_fuel += self.matcher.last_step_stats().map_or(0, |stats| stats.lexer_cost);
        if allowance.lexer_fuel > MAX_LEXER_FUEL { Err(too_complex()) } else { Ok(mask) }
    }

    pub fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.timed(Duration::ZERO, |matcher| matcher.consume_token(token).map_err(reason))
    }

    pub fn has_time_to_spare(&self) -> bool {
        let allowance = self.allowance.lock().unwrap_or_else(PoisonError::into_inner);
        allowance.debt < BURST / SHARE_FOR_GUESSES
            && allowance.lexer_fuel < MAX_LEXER_FUEL / u64::from(SHARE_FOR_GUESSES)
    }

    /// The text that must come next, in the longest tokens. The last is left out, as it may run on into free text.
    pub fn forced(&self) -> Vec<TokenId> {
        // Finding the bytes moves the parser past them.
        let spelt = self.clone().timed(Duration::ZERO, |matcher| {
            let mut bytes = matcher.compute_ff_bytes();
            bytes.truncate(MOST_FORCED_BYTES);
            Ok(matcher.tok_env().map_err(reason)?.tok_trie().greedy_tokenize(&bytes))
        });
        let mut tokens = spelt.unwrap_or_default();
        tokens.pop();
        tokens
    }

    fn timed<T>(&mut self, free: Duration, work: impl FnOnce(&mut Matcher) -> Result<T, String>) -> Result<T, String> {
        let too_slow = || format!("it takes too long to follow; {WHAT_TO_CUT}, or a grammar that is less ambiguous");
        let mut allowance = self.allowance.lock().unwrap_or_else(PoisonError::into_inner);
        if allowance.debt > BURST {
            return Err(too_slow());
        }
        let _armed = self.matcher.cancellation_handle().map(|handle| self.timer.arm(handle));
        let started = thread_time();
        let result = work(&mut self.matcher);
        allowance.debt = (allowance.debt + (thread_time() - started)).saturating_sub(free);
        if self.matcher.is_cancelled() {
            allowance.debt = allowance.debt.max(DEADLINE);
            return Err(too_slow());
        }
        result
    }
}

/// A thread that interrupts work at its deadline. It ends when the last clone is dropped.
#[derive(Clone)]
pub(super) struct Timer(mpsc::Sender<(Instant, Weak<CancellationHandle>)>);

impl Timer {
    pub fn start() -> io::Result<Self> {
        let (sender, deadlines) = mpsc::channel::<(Instant, Weak<CancellationHandle>)>();
        // Every deadline is equally far off, so they arrive in order.
        thread::Builder::new().name("grammar-timer".into()).spawn(move || {
            for (deadline, work) in deadlines {
                thread::sleep(deadline.saturating_duration_since(Instant::now()));
                work.upgrade().inspect(|handle| handle.cancel());
            }
        })?;
        Ok(Self(sender))
    }

    /// Dropping the result disarms it.
    fn arm(&self, handle: CancellationHandle) -> Arc<CancellationHandle> {
        let handle = Arc::new(handle);
        self.0.send((Instant::now() + DEADLINE, Arc::downgrade(&handle))).ok();
        handle
    }
}
