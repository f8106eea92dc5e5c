//! Copies between the host, MLX's arrays and this back end's.

use std::ops::{Range, RangeInclusive};

use cudarc::driver::{result, sys};
use tailrace_mlx::{Array, Dtype, cuda};

use super::{device::Cuda, gpu::check, memory::address};
use crate::{Download, HiddenStates};

/// Uploads of these sizes go through pinned memory, which is kept for the next one.
const PINNED_UPLOAD_BYTES: RangeInclusive<usize> = 256 << 10..=64 << 20;

impl Cuda {
    pub(super) fn zeroed(&self, shape: &[usize], dtype: Dtype) -> Array {
        let array = self.allocator.array(shape, dtype);
        // SAFETY: the array has this many bytes.
        check(
            unsafe { result::memset_d8_async(address(&array), 0, array.bytes(), self.gpu.stream) },
            "clearing memory",
        );
        array
    }

    pub(super) fn write(&self, array: &Array, offset: usize, bytes: &[u8]) {
        assert!(offset + bytes.len() <= array.bytes(), "cannot write past the end of {array:?}");
        if bytes.is_empty() {
            return;
        }
        let target = address(array) + offset as u64;
        // SAFETY: the bytes fit, and the driver has its own copy of pageable memory by the time it returns.
        check(unsafe { result::memcpy_htod_async(target, bytes, self.gpu.stream) }, "uploading");
    }

    /// The ranges lie inside their arrays.
    pub(super) fn write_regions(&self, regions: &[(&Array, Range<usize>)], fill: &mut dyn FnMut(Vec<&mut [u8]>)) {
        if PINNED_UPLOAD_BYTES.contains(&regions.iter().map(|(_, range)| range.len()).sum()) {
            return self.pinned_buffers.upload(regions, fill, &self.gpu);
        }
        let mut staged: Vec<_> = regions.iter().map(|(_, range)| vec![0; range.len()]).collect();
        fill(staged.iter_mut().map(Vec::as_mut_slice).collect());
        regions.iter().zip(&staged).for_each(|((array, range), bytes)| self.write(array, range.start, bytes));
    }

    pub(super) fn copy_in(&self, array: &Array) -> Array {
        let source = array.evaluated();
        let copy = self.allocator.array(&source.shape(), source.dtype());
        if source.bytes() > 0 {
            // SAFETY: the two are the same size, and the wait keeps the source alive until it has been read.
            let status =
                unsafe { sys::cuMemcpyAsync(address(&copy), cuda::address(&source), source.bytes(), self.gpu.stream) };
            check(status.result(), "copying an array");
            check(self.gpu.synchronize(), "copying an array");
        }
        copy
    }

    /// Copies the array into this back end's memory if need be. MLX may move or reuse its own while our kernels run.
    pub(super) fn own(&self, array: &Array) -> Array {
        if cuda::is_lent(array) && array.is_laid_out() {
            return array.clone();
        }
        assert!(!self.is_recording(), "a step for a CUDA graph cannot use {array:?}, which is from a stock op");
        self.copy_in(array)
    }

    pub(super) fn own_tokens(&self, x: &HiddenStates) -> HiddenStates {
        let mut owned = with_backing(x, self.own(x.backing().0));
        owned.adapters.clone_from(&x.adapters);
        owned
    }

    pub(super) fn start_download(&self, arrays: &[Array]) -> Box<dyn Download> {
        let arrays: Vec<_> = arrays.iter().map(|array| self.own(array)).collect();
        self.pinned_buffers.download(&arrays, &self.gpu)
    }
}

/// The same columns of another array.
pub fn with_backing(x: &HiddenStates, backing: Array) -> HiddenStates {
    let first = x.backing().1;
    let rest = backing.dim(1) - first - x.width();
    let [_, columns, _] = HiddenStates::new(backing).split([first, x.width(), rest]);
    columns
}
