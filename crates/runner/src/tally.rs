//! The memory of all the models on a thread.
//!
//! MLX counts for the whole process. A model's own count differs from that by the pages of its KV cache that were never
//! written, on a CPU, and by its own pool on CUDA. The true total is MLX's with every model's difference.

use std::{
    cell::{Cell, RefCell},
    rc::{Rc, Weak},
};

use tailrace_mlx::device::{self, Memory};

/// In active bytes, and in pooled ones.
type Difference = Cell<[isize; 2]>;

thread_local! {
    static DIFFERENCES: RefCell<Vec<Weak<Difference>>> = const { RefCell::new(Vec::new()) };
}

/// One model's entry, which lasts until it is dropped.
pub(crate) struct Tally(Rc<Difference>);

impl Tally {
    pub fn join() -> Self {
        let difference = Rc::default();
        DIFFERENCES.with_borrow_mut(|all| {
            all.retain(|other| other.strong_count() > 0);
            all.push(Rc::downgrade(&difference));
        });
        Self(difference)
    }

    /// Takes this model's count, and adds the others' last differences.
    pub fn total(&self, own: Memory) -> Memory {
        let stock = tailrace_mlx::catch(device::memory).unwrap_or_default();
        self.0.set([own.active as isize - stock.active as isize, own.pooled as isize - stock.pooled as isize]);
        let [active, pooled] = DIFFERENCES.with_borrow(|all| {
            let others = all.iter().filter_map(Weak::upgrade).filter(|other| !Rc::ptr_eq(other, &self.0));
            others.map(|other| other.get()).fold([0, 0], |sum, other| [sum[0] + other[0], sum[1] + other[1]])
        });
        Memory {
            active: own.active.saturating_add_signed(active),
            pooled: own.pooled.saturating_add_signed(pooled),
            peak: own.peak.max(own.active).saturating_add_signed(active),
        }
    }
}
