//! The handle that every kernel is a method of.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{
    pool::Pool,
    rows::{RowsMut, piece},
    simd::Isa,
};

/// About how many floats a light task must touch to be worth handing to another thread.
pub(crate) const GRAIN: usize = 8192;

/// The threads and vector instructions that kernels run on.
pub struct Cpu {
    pub(crate) pool: Arc<Pool>,
    pub(crate) isa: Isa,
    /// Whether a matmul with quantised weights may round its activations to integers.
    pub(crate) always_rounds: bool,
    is_batch_invariant: AtomicBool,
}

impl Cpu {
    /// Uses `threads` threads, the caller among them, and the best instructions that this processor has.
    pub fn new(threads: usize) -> Self {
        Self::with_isa(threads, Isa::available().last().unwrap_or(Isa::Portable))
    }

    /// One for each instruction set that this processor has, so that all can be tested.
    pub fn of_each_kind(threads: usize) -> Vec<Self> {
        Isa::available().map(|isa| Self::with_isa(threads, isa)).collect()
    }

    fn with_isa(threads: usize, isa: Isa) -> Self {
        Self { pool: Pool::shared(threads), isa, always_rounds: false, is_batch_invariant: AtomicBool::new(false) }
    }

    /// For a 16-bit model, which does not ask for f32 arithmetic.
    pub fn rounding_activations(self) -> Self {
        Self { always_rounds: true, ..self }
    }

    /// While it is on, matmuls and attention give each token the very bits that it would get by itself, as they do for
    /// one token. That is slower for more than a few.
    pub fn set_batch_invariant(&self, on: bool) {
        self.is_batch_invariant.store(on, Relaxed);
    }

    pub(crate) fn is_batch_invariant(&self) -> bool {
        self.is_batch_invariant.load(Relaxed)
    }

    /// Runs `task` on every item, `grain` of them at a time.
    pub(crate) fn for_each<T: Send>(&self, items: &mut [T], grain: usize, task: &(dyn Fn(&mut T) + Sync)) {
        struct Items<T>(*mut T);
        // SAFETY: each item is used by one thread.
        unsafe impl<T: Send> Sync for Items<T> {}

        let len = items.len();
        let grain = grain.max(1);
        let items = &Items(items.as_mut_ptr());
        self.pool.run(len.div_ceil(grain), &move |index| {
            // SAFETY: the pieces are inside the slice and do not overlap.
            piece(index, grain, len).for_each(|item| task(unsafe { &mut *{ items }.0.add(item) }));
        });
    }

    /// Runs a light `task` on each row of `out`, with its index.
    pub(crate) fn for_rows(&self, out: &mut [f32], width: usize, task: &(dyn Fn(usize, &mut [f32]) + Sync)) {
        let out = RowsMut::new(out, width);
        let grain = GRAIN.div_ceil(width.max(1));
        self.pool.run(out.count.div_ceil(grain), &|index| {
            // SAFETY: each row is in one piece.
            piece(index, grain, out.count).for_each(|row| task(row, unsafe { out.part(row, 0..width) }));
        });
    }
}
