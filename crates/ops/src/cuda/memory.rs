//! Device memory, from a stream-ordered pool: a freed block can be reused at once, because the stream runs in order.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeMap, HashSet},
    ptr,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use cudarc::driver::{
    DriverError, result,
    sys::{self, CUmemPool_attribute::*},
};
use tailrace_mlx::{Array, Dtype, cuda, device, raise};

use super::gpu::{Gpu, check};

const OUT_OF_MEMORY: DriverError = DriverError(sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY);
const MOST_STOCK_CACHE_BYTES: usize = 32 << 20;
/// More than any input of a recurrent op takes in a ragged graph.
const MOST_KEPT_BYTES: usize = 16 << 20;

/// What a step that is being recorded has touched.
#[derive(Default)]
struct Addressed {
    /// Addresses of its own activations, which the reserve keeps.
    reserved: HashSet<u64>,
    /// Everything else: mostly weights.
    arrays: Vec<Array>,
    fits_exactly: bool,
}

thread_local! {
    static ADDRESSED: RefCell<Option<Addressed>> = const { RefCell::new(None) };
}

/// Runs `work`, which must not unwind, and returns every array outside the reserve whose [`address`] it took.
/// A CUDA graph holds bare addresses, so it must keep these arrays alive.
///
/// With `fits_exactly`, a small array takes no larger block of the reserve. That is for a step that keeps arrays of each
/// layer to its end: each would pin a large block that the next layer needs, and the reserve would gain another.
pub fn addressed_by<T>(fits_exactly: bool, work: impl FnOnce() -> T) -> (T, Vec<Array>) {
    ADDRESSED.set(Some(Addressed { fits_exactly, ..Addressed::default() }));
    let outcome = work();
    (outcome, ADDRESSED.take().unwrap_or_default().arrays)
}

/// Where an array in this back end's own memory starts.
pub fn address(array: &Array) -> u64 {
    assert!(cuda::is_lent(array), "{array:?} must come from `adopt`, `zeros` or a tuned op");
    // SAFETY: only this back end lends memory, and only under the CUDA build.
    let address = unsafe { cuda::address(array) };
    ADDRESSED.with_borrow_mut(|addressed| {
        if let Some(addressed) = addressed.as_mut().filter(|addressed| !addressed.reserved.contains(&address)) {
            addressed.arrays.push(array.clone());
        }
    });
    address
}

/// Null for an absent array.
pub fn optional_address(array: &Option<Array>) -> u64 {
    array.as_ref().map_or(0, address)
}

fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Shared with every block, since arrays may outlive the back end.
struct Pool {
    handle: sys::CUmemoryPool,
    context: sys::CUcontext,
    /// MLX drops arrays on threads of its own, which must keep off the stream: it may be recording.
    dropped: Mutex<Vec<(u64, usize)>>,
}

// SAFETY: any thread may use the driver's handles, and the list is behind a lock.
unsafe impl Send for Pool {}
unsafe impl Sync for Pool {}

impl Drop for Pool {
    fn drop(&mut self) {
        // SAFETY: no block is left, and the back end has waited for its stream.
        unsafe {
            let _ = result::ctx::set_current(self.context);
            for (address, _) in locked(&self.dropped).drain(..) {
                let _ = result::free_sync(address);
            }
            let _ = result::mem_pool::destroy(self.handle);
        }
    }
}

struct Block {
    address: u64,
    bytes: usize,
    pool: Arc<Pool>,
}

impl Drop for Block {
    fn drop(&mut self) {
        locked(&self.pool.dropped).push((self.address, self.bytes));
    }
}

/// The blocks that recorded steps use, by size. They never go back to the pool, because a replay writes to them.
/// Only one step runs at a time, so all the recordings share them, and those after the largest need few more.
type Reserve = Arc<Mutex<BTreeMap<usize, Vec<Block>>>>;

struct Lease(Option<Block>, Reserve);

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(block) = self.0.take() {
            locked(&self.1).entry(block.bytes).or_default().push(block);
        }
    }
}

pub struct Allocator {
    gpu: Gpu,
    pool: Arc<Pool>,
    reserve: Reserve,
    active: Cell<usize>,
    peak: Cell<usize>,
    limit: Cell<usize>,
}

impl Allocator {
    pub fn new(gpu: Gpu) -> Self {
        let properties = sys::CUmemPoolProps {
            allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
            handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
            location: sys::CUmemLocation {
                type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                id: gpu.ordinal,
            },
            win32SecurityAttributes: ptr::null_mut(),
            maxSize: 0,
            usage: 0,
            reserved: [0; 54],
        };
        // SAFETY: the properties are a local.
        let handle = check(unsafe { result::mem_pool::create(&properties) }, "making a memory pool");
        // The driver would otherwise empty the pool at every wait. `trim` decides instead.
        let mut threshold = u64::MAX;
        // SAFETY: the pool is live, and the attribute is a u64.
        let set = unsafe {
            result::mem_pool::set_attribute(handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, (&raw mut threshold).cast())
        };
        check(set, "making a memory pool");
        let pool = Arc::new(Pool { handle, context: gpu.context, dropped: Mutex::default() });
        Self {
            gpu,
            pool,
            reserve: Reserve::default(),
            active: Cell::new(0),
            peak: Cell::new(0),
            limit: Cell::new(usize::MAX),
        }
    }

    /// An array that may hold anything.
    pub fn array(&self, shape: &[usize], dtype: Dtype) -> Array {
        let block = self.block(byte_count(shape, dtype));
        // SAFETY: the block is large enough, and is the array's own.
        unsafe { cuda::lend(block.address, shape, dtype, block) }
    }

    /// An array for a step that is being recorded.
    pub fn reserved_array(&self, shape: &[usize], dtype: Dtype) -> Array {
        let bytes = byte_count(shape, dtype);
        let fits_exactly = ADDRESSED.with_borrow(|addressed| addressed.as_ref().is_some_and(|it| it.fits_exactly));
        let most = if fits_exactly && bytes <= MOST_KEPT_BYTES { bytes } else { usize::MAX };
        let spare = locked(&self.reserve).range_mut(bytes..=most).find_map(|(_, blocks)| blocks.pop());
        let block = spare.unwrap_or_else(|| self.block(bytes));
        ADDRESSED.with_borrow_mut(|addressed| addressed.as_mut().map(|it| it.reserved.insert(block.address)));
        // SAFETY: the block is large enough, and the lease keeps it.
        unsafe { cuda::lend(block.address, shape, dtype, Lease(Some(block), self.reserve.clone())) }
    }

    /// A lasting view of the first rows of a recorded step's result, which leaves other recordings free to use the same block.
    pub fn shared_view(&self, array: &Array, rows: usize) -> Array {
        assert!(rows <= array.dim(0), "{array:?} has fewer than {rows} rows");
        // SAFETY: the reserve keeps its blocks, and the clone keeps the reserve.
        unsafe { cuda::lend(address(array), &[rows, array.dim(1)], array.dtype(), self.reserve.clone()) }
    }

    /// With MLX's own.
    pub fn usage(&self) -> device::Memory {
        self.free_dropped();
        let stock = device::memory();
        let active = self.active.get();
        let pooled = stock.pooled + self.reserved().saturating_sub(active);
        device::Memory { active: stock.active + active, pooled, peak: self.peak.get().max(stock.active + active) }
    }

    pub fn limit(&self, total: usize, pool: usize) {
        self.limit.set(total);
        // Stock ops are rare once the model is loaded, so what they leave behind would only crowd this pool.
        device::limit_memory(total, (pool / 8).min(MOST_STOCK_CACHE_BYTES));
        device::clear_pool();
        self.trim();
    }

    /// Returns freed memory to the device only when the pool is over the limit, because mapping it again is slow.
    pub fn trim(&self) {
        let usage = self.usage();
        let excess = usage.pooled.saturating_sub(self.limit.get().saturating_sub(usage.active));
        if excess > 0 {
            self.trim_to(self.reserved().saturating_sub(excess));
        }
    }

    fn block(&self, bytes: usize) -> Block {
        self.free_dropped();
        // SAFETY: the pool and the stream are live.
        let allocate = || unsafe { result::mem_pool::alloc_async(self.pool.handle, bytes, self.gpu.stream) };
        let mut status = allocate();
        if status == Err(OUT_OF_MEMORY) {
            device::synchronize();
            device::clear_pool();
            self.free_dropped();
            let _ = self.gpu.synchronize();
            self.trim_to(0);
            status = allocate();
        }
        if status == Err(OUT_OF_MEMORY) {
            raise(format!("out of GPU memory while allocating {bytes} bytes"));
        }
        let address = check(status, "allocating memory");
        self.active.set(self.active.get() + bytes);
        self.peak.set(self.peak.get().max(self.active.get() + device::memory().active));
        Block { address, bytes, pool: self.pool.clone() }
    }

    fn free_dropped(&self) {
        for (address, bytes) in locked(&self.pool.dropped).drain(..) {
            self.active.set(self.active.get() - bytes);
            // SAFETY: whatever used the block is already on the stream. This fails only on a lost device.
            let _ = unsafe { result::free_async(address, self.gpu.stream) };
        }
    }

    fn reserved(&self) -> usize {
        let mut bytes = 0u64;
        // SAFETY: the pool is live. On a lost device the answer stays zero.
        let _ = unsafe {
            result::mem_pool::get_attribute(
                self.pool.handle,
                CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT,
                (&raw mut bytes).cast(),
            )
        };
        bytes as usize
    }

    fn trim_to(&self, bytes: usize) {
        // SAFETY: the pool is live, and keeps whatever is still in use.
        check(unsafe { result::mem_pool::trim_to(self.pool.handle, bytes) }, "releasing memory");
    }
}

/// The driver gives no address for zero bytes.
fn byte_count(shape: &[usize], dtype: Dtype) -> usize {
    (shape.iter().product::<usize>() * dtype.size()).max(1)
}
