//! Steps the requests' constraints, through their replies and their drafts.

use std::{
    collections::HashMap,
    iter,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{LazyLock, Mutex, PoisonError},
    thread,
};

use rayon::{ThreadPool, ThreadPoolBuilder};
use tailrace_types::{Constraint, TokenId};

use crate::shared::RequestId;

/// Grammars are followed by recursion.
const STACK_BYTES: usize = 64 << 20;
const MOST_MASK_THREADS: usize = 8;

/// They start with the first constraint. Half of the cores are left to the step and the server.
static MASK_THREADS: LazyLock<Option<ThreadPool>> = LazyLock::new(|| {
    let threads = (thread::available_parallelism().map_or(1, usize::from) / 2).clamp(1, MOST_MASK_THREADS);
    let builder = ThreadPoolBuilder::new().num_threads(threads).thread_name(|_| "masks".into());
    builder.stack_size(STACK_BYTES).build().ok()
});

type Mask = Option<Vec<u32>>;

#[derive(Default)]
pub(crate) struct Constraints(HashMap<RequestId, Stepped>);

struct Stepped {
    /// An error stays, so that it ends the request whoever met it first.
    constraint: Result<Box<dyn Constraint>, String>,
    /// How many tokens it has accepted. Asking again, as after a failed step, accepts nothing twice.
    accepted: usize,
    /// For the token after those, and then for the token after each draft.
    masks: Vec<Mask>,
}

impl Constraints {
    pub fn insert(&mut self, id: RequestId, constraint: Option<Box<dyn Constraint>>) {
        self.0.extend(constraint.map(|it| (id, Stepped { constraint: Ok(it), accepted: 0, masks: Vec::new() })));
    }

    pub fn remove(&mut self, id: RequestId) {
        self.0.remove(&id);
    }

    /// Makes the mask for the token after `generated`, unless it is there already.
    pub fn prepare(&mut self, id: RequestId, generated: &[TokenId]) -> Result<(), String> {
        self.0.get_mut(&id).map_or(Ok(()), |stepped| stepped.prepare(generated).map(drop))
    }

    /// Does the same for these replies on other threads, while `work` runs on this one, which then joins in.
    pub fn prepare_beside<T>(&mut self, replies: &HashMap<RequestId, &[TokenId]>, work: impl FnOnce() -> T) -> T {
        let jobs = self.0.iter_mut().filter_map(|(id, stepped)| Some((stepped, *replies.get(id)?)));
        let jobs: Vec<_> = jobs.filter(|(stepped, generated)| !stepped.is_prepared(generated)).collect();
        // What this leaves undone is done before sampling.
        let Some(pool) = jobs.first().and_then(|_| MASK_THREADS.as_ref()) else { return work() };
        let threads = jobs.len().min(pool.current_num_threads());
        let jobs = Mutex::new(jobs);
        let next_job = || jobs.lock().unwrap_or_else(PoisonError::into_inner).pop();
        let prepare = || iter::from_fn(next_job).for_each(|(stepped, generated)| drop(stepped.prepare(generated)));
        pool.in_place_scope(|scope| {
            (0..threads).for_each(|_| scope.spawn(|_| prepare()));
            let outcome = work();
            prepare();
            outcome
        })
    }

    /// How many requests have a constraint.
    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// The prepared mask for the token after this many drafts.
    pub fn mask(&self, id: RequestId, drafts: usize) -> Option<&[u32]> {
        self.0.get(&id)?.masks.get(drafts)?.as_deref()
    }

    /// See [`Constraint::forced`].
    pub fn forced(&mut self, id: RequestId, generated: &[TokenId]) -> Vec<TokenId> {
        let constraint = self.0.get_mut(&id).and_then(|stepped| stepped.follow(generated).ok());
        constraint.and_then(|constraint| guarded(|| Ok(constraint.forced())).ok()).unwrap_or_default()
    }

    /// Cuts the drafts before the first that is not allowed, and makes the masks for the rest.
    pub fn admit_drafts(&mut self, id: RequestId, generated: &[TokenId], drafts: &mut Vec<TokenId>) {
        let Some(stepped) = self.0.get_mut(&id).filter(|_| !drafts.is_empty()) else { return };
        let fork = stepped.prepare(generated).and_then(|constraint| guarded(|| Ok(constraint.fork())));
        let Ok(Some(mut fork)) = fork else { return drafts.clear() };
        stepped.masks.truncate(1);
        for (index, &draft) in drafts.iter().enumerate() {
            if !allows(&stepped.masks[index], draft) {
                break;
            }
            let Ok(mask) = guarded(|| fork.accept(draft).and_then(|()| fork.allowed())) else { break };
            stepped.masks.push(mask);
        }
        drafts.truncate(stepped.masks.len() - 1);
    }
}

impl Stepped {
    fn is_prepared(&self, generated: &[TokenId]) -> bool {
        self.accepted == generated.len() && !self.masks.is_empty()
    }

    fn follow(&mut self, generated: &[TokenId]) -> Result<&dyn Constraint, String> {
        if self.accepted < generated.len() {
            let fresh = &generated[std::mem::replace(&mut self.accepted, generated.len())..];
            self.masks.clear();
            self.attempt(|constraint| fresh.iter().try_for_each(|token| constraint.accept(*token)))?;
        }
        self.constraint.as_deref().map_err(String::clone)
    }

    fn prepare(&mut self, generated: &[TokenId]) -> Result<&dyn Constraint, String> {
        self.follow(generated)?;
        if self.masks.is_empty() {
            let mask = self.attempt(|constraint| constraint.allowed())?;
            self.masks.push(mask);
        }
        self.follow(generated)
    }

    fn attempt<T>(&mut self, step: impl FnOnce(&mut dyn Constraint) -> Result<T, String>) -> Result<T, String> {
        let constraint = self.constraint.as_mut().map_err(|cause| cause.clone())?;
        guarded(|| step(constraint.as_mut())).inspect_err(|cause| self.constraint = Err(cause.clone()))
    }
}

fn allows(mask: &Mask, token: TokenId) -> bool {
    mask.as_ref().is_none_or(|mask| mask.get(token as usize / 32).is_some_and(|word| word >> (token % 32) & 1 == 1))
}

/// A grammar comes from the client, so even its panic must end only that request.
fn guarded<T>(step: impl FnOnce() -> Result<T, String>) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(step)).unwrap_or_else(|_| Err("the output constraint panicked".into()))
}
