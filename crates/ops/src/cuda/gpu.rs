//! The GPU that MLX runs on, its stream, and the driver's errors.

use std::ptr;

use cudarc::driver::{
    DriverError, result,
    sys::{self, CUdevice_attribute::*, CUresult},
};
use tailrace_mlx::raise;

/// Makes a large GPU choose its kernels as a smaller one would, for tests and benchmarks.
const SHARED_BYTES_VARIABLE: &str = "TAILRACE_CUDA_SHARED_BYTES";

#[derive(Debug, Clone, Copy)]
pub struct Gpu {
    pub context: sys::CUcontext,
    pub stream: sys::CUstream,
    pub ordinal: sys::CUdevice,
    /// 12040 for CUDA 12.4.
    pub driver_version: i32,
    /// 90 for compute capability 9.0.
    pub capability: usize,
    pub multiprocessors: usize,
    /// The most that one block can have.
    pub shared_bytes: usize,
    /// By [`SHARED_BYTES_VARIABLE`].
    is_capped: bool,
}

impl Gpu {
    pub fn of_this_thread() -> Self {
        let stream = tailrace_mlx::cuda::stream() as sys::CUstream;
        let mut context = ptr::null_mut();
        let mut ordinal = 0;
        let mut driver_version = 0;
        // SAFETY: the stream is live, and the results go to locals.
        unsafe {
            check(sys::cuStreamGetCtx(stream, &mut context).result(), "finding MLX's context");
            check(result::ctx::set_current(context), "entering MLX's context");
            check(sys::cuCtxGetDevice(&mut ordinal).result(), "finding MLX's device");
            check(sys::cuDriverGetVersion(&mut driver_version).result(), "finding the driver's version");
        }
        // SAFETY: the driver gave this ordinal.
        let attribute = |name| check(unsafe { result::device::get_attribute(ordinal, name) }, "describing the device");
        let major = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
        let minor = attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
        if major < 8 {
            raise(format!("the kernels need compute capability 8.0, and this GPU has {major}.{minor}"));
        }
        let shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN) as usize;
        let cap = shared_bytes_cap();
        Self {
            context,
            stream,
            ordinal,
            driver_version,
            capability: (10 * major + minor) as usize,
            multiprocessors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT) as usize,
            shared_bytes: cap.map_or(shared_bytes, |cap| cap.min(shared_bytes)),
            is_capped: cap.is_some(),
        }
    }

    /// Only this generation has `wgmma`.
    pub fn is_hopper(&self) -> bool {
        self.capability == 90 && !self.is_capped
    }

    /// Waits for the stream.
    pub fn synchronize(&self) -> Result<(), DriverError> {
        // SAFETY: the stream lives as long as this thread.
        unsafe { result::stream::synchronize(self.stream) }
    }

    /// After a fault in a kernel, the context refuses everything.
    pub fn is_lost(&self) -> bool {
        // SAFETY: the stream lives as long as this thread.
        !matches!(unsafe { sys::cuStreamQuery(self.stream) }, CUresult::CUDA_SUCCESS | CUresult::CUDA_ERROR_NOT_READY)
    }
}

fn shared_bytes_cap() -> Option<usize> {
    let text = std::env::var(SHARED_BYTES_VARIABLE).ok().filter(|text| !text.is_empty())?;
    let refuse = |_| raise(format!("{SHARED_BYTES_VARIABLE} is {text:?}, but must be a number of bytes"));
    let cap = text.trim().parse().unwrap_or_else(refuse);
    tracing::warn!("{SHARED_BYTES_VARIABLE} limits a block to {cap} bytes, and turns Hopper's own kernels off");
    Some(cap)
}

/// Unwinds with the driver's description of a failure.
pub fn check<T>(outcome: Result<T, DriverError>, doing: &str) -> T {
    outcome.unwrap_or_else(|error| {
        let text = error.error_string().unwrap_or(c"an unknown error").to_string_lossy();
        raise(format!("CUDA failed while {doing}: {text} ({})", error.0 as u32))
    })
}
