//! Copies from the device to the host that do not block.

use std::{cell::RefCell, ptr, rc::Rc, slice};

use cudarc::driver::{result, sys};
use tailrace_mlx::Array;

use super::{
    gpu::{Gpu, check},
    memory::address,
};
use crate::Download;

const SMALLEST_BUFFER_WORDS: usize = 1 << 14;

/// Pinned memory is slow to allocate, so finished downloads leave theirs here.
#[derive(Clone, Default)]
pub struct PinnedBuffers(Rc<RefCell<Vec<PinnedBuffer>>>);

impl PinnedBuffers {
    /// The arrays are in this back end's memory, and are whole words long.
    pub fn download(&self, arrays: &[Array], gpu: &Gpu) -> Box<dyn Download> {
        let lengths: Vec<_> = arrays.iter().map(|array| array.bytes() / 4).collect();
        let capacity = lengths.iter().sum::<usize>().next_power_of_two().max(SMALLEST_BUFFER_WORDS);
        let mut spares = self.0.borrow_mut();
        let fitting = (0..spares.len()).filter(|&at| spares[at].capacity >= capacity);
        let spare = fitting.min_by_key(|&at| spares[at].capacity).map(|at| spares.swap_remove(at));
        let buffer = spare.unwrap_or_else(|| PinnedBuffer::new(capacity));
        let mut target = buffer.words;
        // SAFETY: the buffer has room for them all, and is not freed before its event.
        unsafe {
            for array in arrays.iter().filter(|array| array.size() > 0) {
                let status = sys::cuMemcpyDtoHAsync_v2(target.cast(), address(array), array.bytes(), gpu.stream);
                check(status.result(), "downloading");
                target = target.add(array.bytes() / 4);
            }
            check(result::event::record(buffer.filled, gpu.stream), "downloading");
        }
        Box::new(Pending { buffer, lengths, spares: self.clone() })
    }
}

/// Page-locked host memory, without which a copy to the host would block.
struct PinnedBuffer {
    words: *mut u32,
    capacity: usize,
    filled: sys::CUevent,
}

impl PinnedBuffer {
    fn new(capacity: usize) -> Self {
        let mut words = ptr::null_mut();
        // SAFETY: the result goes to a local.
        check(unsafe { sys::cuMemAllocHost_v2(&mut words, 4 * capacity) }.result(), "pinning host memory");
        let filled = check(result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING), "making an event");
        Self { words: words.cast(), capacity, filled }
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: both are this buffer's own, and the wait outlasts any copy into it.
        unsafe {
            let _ = result::event::synchronize(self.filled);
            let _ = result::event::destroy(self.filled);
            let _ = result::free_host(self.words.cast());
        }
    }
}

struct Pending {
    buffer: PinnedBuffer,
    lengths: Vec<usize>,
    spares: PinnedBuffers,
}

impl Download for Pending {
    fn is_ready(&self) -> bool {
        // SAFETY: the event is live. A failure counts as ready: the driver repeats it, so `wait` reports it.
        unsafe { sys::cuEventQuery(self.buffer.filled) != sys::CUresult::CUDA_ERROR_NOT_READY }
    }

    fn wait(self: Box<Self>) -> Vec<Vec<u32>> {
        // SAFETY: once the event has passed, the copies have written this many words.
        let mut words = unsafe {
            check(result::event::synchronize(self.buffer.filled), "running a step");
            slice::from_raw_parts(self.buffer.words, self.lengths.iter().sum())
        };
        let arrays =
            self.lengths.iter().map(|&length| words.split_off(..length).unwrap_or_default().to_vec()).collect();
        self.spares.0.borrow_mut().push(self.buffer);
        arrays
    }
}
