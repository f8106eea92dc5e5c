//! Copies between the device and the host that do not block, through page-locked memory.

use std::{cell::RefCell, ops::Range, ptr, rc::Rc, slice};

use cudarc::driver::{result, sys};
use tailrace_mlx::Array;

use super::{
    gpu::{Gpu, check},
    memory::address,
};
use crate::Download;

const SMALLEST_BUFFER_BYTES: usize = 64 << 10;
/// With this many buffers of a size still in use, a copy waits for one rather than pin more memory.
const MOST_BUSY_BUFFERS: usize = 2;
/// Each region of an upload starts on a multiple of this, so that it can be filled as any type.
const ALIGNMENT: usize = 16;

/// Pinned memory is slow to allocate, so finished copies leave theirs here, oldest first.
#[derive(Clone, Default)]
pub struct PinnedBuffers(Rc<RefCell<Vec<PinnedBuffer>>>);

impl PinnedBuffers {
    /// The arrays are in this back end's memory, and are whole words long.
    pub fn download(&self, arrays: &[Array], gpu: &Gpu) -> Box<dyn Download> {
        let lengths: Vec<_> = arrays.iter().map(Array::bytes).collect();
        let buffer = self.take(lengths.iter().sum());
        let mut target = buffer.bytes;
        // SAFETY: the buffer has room for them all, and is not freed before its event.
        unsafe {
            for array in arrays.iter().filter(|array| array.size() > 0) {
                let status = sys::cuMemcpyDtoHAsync_v2(target.cast(), address(array), array.bytes(), gpu.stream);
                check(status.result(), "downloading");
                target = target.add(array.bytes());
            }
            check(result::event::record(buffer.copied, gpu.stream), "downloading");
        }
        Box::new(Pending { buffer, lengths, spares: self.clone() })
    }

    /// Lets `fill` write byte ranges of arrays in this back end's memory. The ranges lie inside their arrays.
    pub fn upload(&self, regions: &[(&Array, Range<usize>)], fill: &mut dyn FnMut(Vec<&mut [u8]>), gpu: &Gpu) {
        let room = |range: &Range<usize>| range.len().next_multiple_of(ALIGNMENT);
        let total = regions.iter().map(|(_, range)| room(range)).sum();
        let buffer = self.take(total);
        // SAFETY: the buffer has this many bytes, and no copy is using it.
        let mut rest = unsafe {
            buffer.bytes.write_bytes(0, total);
            slice::from_raw_parts_mut(buffer.bytes, total)
        };
        let piece = |(_, range): &(&Array, Range<usize>)| {
            &mut rest.split_off_mut(..room(range)).unwrap_or_default()[..range.len()]
        };
        fill(regions.iter().map(piece).collect());
        let mut source = buffer.bytes;
        // SAFETY: each piece fits its range, and the buffer is neither reused nor freed before its event.
        unsafe {
            for (array, range) in regions.iter().filter(|(_, range)| !range.is_empty()) {
                let target = address(array) + range.start as u64;
                check(sys::cuMemcpyHtoDAsync_v2(target, source.cast(), range.len(), gpu.stream).result(), "uploading");
                source = source.add(room(range));
            }
            check(result::event::record(buffer.copied, gpu.stream), "uploading");
        }
        self.0.borrow_mut().push(buffer);
    }

    /// A buffer that no copy is using.
    fn take(&self, bytes: usize) -> PinnedBuffer {
        let capacity = bytes.next_power_of_two().max(SMALLEST_BUFFER_BYTES);
        let mut spares = self.0.borrow_mut();
        let fitting: Vec<_> = (0..spares.len()).filter(|&at| spares[at].capacity == capacity).collect();
        let idle = fitting.iter().find(|&&at| spares[at].is_idle());
        let Some(&at) = idle.or(fitting.first().filter(|_| fitting.len() >= MOST_BUSY_BUFFERS)) else {
            return PinnedBuffer::new(capacity);
        };
        spares[at].wait();
        spares.remove(at)
    }
}

struct PinnedBuffer {
    bytes: *mut u8,
    capacity: usize,
    /// Follows the last copy into it or out of it.
    copied: sys::CUevent,
}

impl PinnedBuffer {
    fn new(capacity: usize) -> Self {
        let mut bytes = ptr::null_mut();
        // SAFETY: the result goes to a local.
        check(unsafe { sys::cuMemAllocHost_v2(&mut bytes, capacity) }.result(), "pinning host memory");
        let copied = check(result::event::create(sys::CUevent_flags::CU_EVENT_DISABLE_TIMING), "making an event");
        Self { bytes: bytes.cast(), capacity, copied }
    }

    /// A failure counts as idle: the driver repeats it, so `wait` reports it.
    fn is_idle(&self) -> bool {
        // SAFETY: the event is live.
        unsafe { sys::cuEventQuery(self.copied) != sys::CUresult::CUDA_ERROR_NOT_READY }
    }

    fn wait(&self) {
        // SAFETY: the event is live.
        check(unsafe { result::event::synchronize(self.copied) }, "running a step");
    }
}

impl Drop for PinnedBuffer {
    fn drop(&mut self) {
        // SAFETY: both are this buffer's own, and the wait outlasts any copy that uses it.
        unsafe {
            let _ = result::event::synchronize(self.copied);
            let _ = result::event::destroy(self.copied);
            let _ = result::free_host(self.bytes.cast());
        }
    }
}

struct Pending {
    buffer: PinnedBuffer,
    /// In bytes.
    lengths: Vec<usize>,
    spares: PinnedBuffers,
}

impl Download for Pending {
    fn is_ready(&self) -> bool {
        self.buffer.is_idle()
    }

    fn wait(self: Box<Self>) -> Vec<Vec<u32>> {
        let mut arrays = Vec::new();
        self.read(&mut |bytes| arrays.push(bytemuck::cast_slice(bytes).to_vec()));
        arrays
    }

    fn read(self: Box<Self>, visit: &mut dyn FnMut(&[u8])) {
        self.buffer.wait();
        // SAFETY: once the event has passed, the copies have written this many bytes.
        let mut bytes = unsafe { slice::from_raw_parts(self.buffer.bytes, self.lengths.iter().sum()) };
        self.lengths.iter().for_each(|&length| visit(bytes.split_off(..length).unwrap_or_default()));
        self.spares.0.borrow_mut().push(self.buffer);
    }
}
