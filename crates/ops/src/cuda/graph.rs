//! Work that is recorded, captured as a CUDA graph, and replayed.

use std::ptr;

use cudarc::driver::{result, sys};
use tailrace_mlx::{catch, raise};

use super::gpu::{Gpu, check};

/// Starts a kernel or a library call on the stream.
pub type Work = Box<dyn Fn()>;

/// The graphs that one recording gives. The first two are the step, and differ in their attention.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Variant {
    /// Sequences decode, and share no long prefix.
    Unshared,
    /// Attention follows a plan, for shared prefixes or for a ragged step.
    Shared,
    /// Follows a ragged step, once it is known which drafts were right.
    Commit,
}

/// In order. Work with no variant belongs to both graphs of the step.
pub type Recording = Vec<(Option<Variant>, Work)>;

pub struct CudaGraph {
    executable: sys::CUgraphExec,
}

impl CudaGraph {
    pub fn capture(gpu: &Gpu, recording: &Recording, variant: Variant) -> Self {
        let work = recording.iter().filter(|(only, _)| only.map_or(variant != Variant::Commit, |only| only == variant));
        let mut executable = ptr::null_mut();
        // SAFETY: the capture is always ended, and its graph is destroyed once it has been instantiated.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            check(result::stream::begin_capture(gpu.stream, mode), "capturing a CUDA graph");
            let outcome = catch(|| work.for_each(|(_, work)| work()));
            let instantiated = result::stream::end_capture(gpu.stream).and_then(|graph| {
                let status = outcome.is_ok().then(|| sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0));
                let _ = result::graph::destroy(graph);
                status.map_or(Ok(()), sys::CUresult::result)
            });
            outcome.unwrap_or_else(|error| raise(error));
            check(instantiated, "capturing a CUDA graph");
            // The first replay would otherwise do this, while a request waits.
            let graph = Self { executable };
            check(result::graph::upload(executable, gpu.stream), "uploading a CUDA graph");
            graph
        }
    }

    /// # Safety
    /// All that the recorded work addresses must be alive, and hold what its kernels expect.
    pub unsafe fn replay(&self, gpu: &Gpu) {
        // SAFETY: the contract is the same.
        check(unsafe { result::graph::launch(self.executable, gpu.stream) }, "replaying a CUDA graph");
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the handle is this graph's own, and the driver lets a running one finish.
        let _ = unsafe { result::graph::exec_destroy(self.executable) };
    }
}
