//! A fork-join pool for regions that last microseconds, which is less than it takes to wake a sleeping thread.
//!
//! The caller works too, and waits only for tasks that have begun: a helper that gets no CPU time delays nobody.

use std::{
    any::Any,
    cell::RefCell,
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Arc, Mutex, PoisonError, Weak,
        atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering::*},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

/// How long a helper stays awake for the next region.
const LINGER: Duration = Duration::from_millis(2);
/// Polls between offers of the core to other threads.
const POLLS: usize = 256;

type Task<'a> = dyn Fn(usize) + Sync + 'a;

pub(crate) struct Pool {
    shared: Arc<Shared>,
    helpers: Vec<JoinHandle<()>>,
    busy: AtomicBool,
}

struct Shared {
    /// The open region, or null.
    region: AtomicPtr<Region<'static>>,
    /// How many regions have been opened.
    opened: Padded,
    /// How many helpers may be looking at the region.
    inside: Padded,
    /// For each thread, the next task of its share. Shares are contiguous, so that each thread streams through memory.
    cursors: Vec<Padded>,
    closing: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct Padded(AtomicUsize);

struct Region<'a> {
    task: &'a Task<'a>,
    count: usize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

impl Pool {
    /// The calling thread's pool of this size. Models that take turns on one thread would otherwise each have helpers,
    /// and those of the last model would spin beside those of the next.
    pub fn shared(threads: usize) -> Arc<Self> {
        thread_local!(static POOLS: RefCell<Vec<(usize, Weak<Pool>)>> = RefCell::default());
        POOLS.with_borrow_mut(|pools| {
            pools.retain(|(_, pool)| pool.strong_count() > 0);
            pools.iter().filter(|(size, _)| *size == threads).find_map(|(_, pool)| pool.upgrade()).unwrap_or_else(
                || {
                    let pool = Arc::new(Self::new(threads));
                    pools.push((threads, Arc::downgrade(&pool)));
                    pool
                },
            )
        })
    }

    /// A pool of up to `threads` threads, the caller among them.
    fn new(threads: usize) -> Self {
        let shared = Arc::new(Shared {
            region: AtomicPtr::default(),
            opened: Padded::default(),
            inside: Padded::default(),
            cursors: (0..threads.max(1)).map(|_| Padded::default()).collect(),
            closing: AtomicBool::new(false),
        });
        // If the system refuses a thread, the others take over its share.
        let spawn = |seat| {
            let shared = Arc::clone(&shared);
            thread::Builder::new().name(format!("kernels-{seat}")).spawn(move || shared.help(seat)).ok()
        };
        Self { helpers: (1..threads).map_while(spawn).collect(), shared, busy: AtomicBool::new(false) }
    }

    pub fn threads(&self) -> usize {
        self.helpers.len() + 1
    }

    /// Runs `task` once for each index below `count`. A task's panic resumes here, after the others have ended.
    pub fn run(&self, count: usize, task: &Task) {
        if count < 2 || self.helpers.is_empty() || self.busy.swap(true, Acquire) {
            return (0..count).for_each(task);
        }
        let shared = &*self.shared;
        let region = Region { task, count, panic: Mutex::new(None) };
        for (seat, cursor) in shared.cursors.iter().enumerate() {
            cursor.0.store(shared.share_start(seat, count), Relaxed);
        }
        shared.region.store(ptr::from_ref(&region).cast_mut().cast(), SeqCst);
        shared.opened.0.fetch_add(1, SeqCst);
        self.wake();
        shared.work(&region, 0);
        shared.region.store(ptr::null_mut(), SeqCst);
        while !poll(|| shared.inside.0.load(SeqCst) == 0) {}
        self.busy.store(false, Release);
        if let Some(payload) = region.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(payload);
        }
    }

    fn wake(&self) {
        self.helpers.iter().for_each(|helper| helper.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closing.store(true, SeqCst);
        self.shared.opened.0.fetch_add(1, SeqCst);
        self.wake();
        self.helpers.drain(..).for_each(|helper| drop(helper.join()));
    }
}

impl Shared {
    fn share_start(&self, seat: usize, count: usize) -> usize {
        (seat * count).div_ceil(self.cursors.len())
    }

    fn help(&self, seat: usize) {
        let mut seen = 0;
        while !self.closing.load(SeqCst) {
            let idle_since = Instant::now();
            while !poll(|| self.opened.0.load(SeqCst) != seen) {
                if idle_since.elapsed() > LINGER {
                    thread::park();
                }
            }
            seen = self.opened.0.load(SeqCst);
            self.inside.0.fetch_add(1, SeqCst);
            // SAFETY: `run` clears the pointer, and then keeps the region alive until nobody is inside.
            if let Some(region) = unsafe { self.region.load(SeqCst).as_ref() } {
                self.work(region, seat);
            }
            self.inside.0.fetch_sub(1, SeqCst);
        }
    }

    /// Works through this thread's share, and then through what is left of the others'.
    fn work(&self, region: &Region, seat: usize) {
        let drain = || {
            for share in (seat..self.cursors.len()).chain(0..seat) {
                let cursor = &self.cursors[share].0;
                let end = self.share_start(share + 1, region.count);
                while let Ok(index) = cursor.fetch_update(Relaxed, Relaxed, |next| (next < end).then_some(next + 1)) {
                    (region.task)(index);
                }
            }
        };
        if let Err(payload) = panic::catch_unwind(AssertUnwindSafe(drain)) {
            region.panic.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(payload);
        }
    }
}

/// Spins briefly for `ready`, and yields the core if it does not come.
fn poll(ready: impl Fn() -> bool) -> bool {
    for _ in 0..POLLS {
        if ready() {
            return true;
        }
        std::hint::spin_loop();
    }
    thread::yield_now();
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_once() {
        let pool = Pool::new(5);
        for count in (0..200).chain([5000]) {
            let runs: Vec<_> = (0..count).map(|_| AtomicUsize::new(0)).collect();
            pool.run(count, &|index| _ = runs[index].fetch_add(1, Relaxed));
            assert!(runs.iter().all(|runs| runs.load(Relaxed) == 1));
        }
    }

    #[test]
    fn a_thread_has_one_pool_of_each_size() {
        let [first, other, again] = [3, 2, 3].map(Pool::shared);
        assert!(Arc::ptr_eq(&first, &again) && other.threads() == 2);
        assert!(!Arc::ptr_eq(&first, &thread::spawn(|| Pool::shared(3)).join().unwrap()));
    }

    #[test]
    fn a_helper_wakes_and_its_panic_reaches_the_caller() {
        let pool = Pool::new(2);
        thread::sleep(LINGER * 5);
        let caller = thread::current().id();
        let both = std::sync::Barrier::new(2);
        let task = |_| {
            both.wait();
            assert!(thread::current().id() == caller, "from the helper");
        };
        let payload = panic::catch_unwind(AssertUnwindSafe(|| pool.run(2, &task))).unwrap_err();
        assert_eq!(payload.downcast_ref(), Some(&"from the helper"));

        let total = AtomicUsize::new(0);
        pool.run(4, &|_| pool.run(10, &|index| _ = total.fetch_add(index, Relaxed)));
        assert_eq!(total.into_inner(), 180);
    }
}
