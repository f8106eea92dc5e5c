//! A decode step captured as a CUDA graph, with what it takes to replay it safely.

use std::ptr;

use cudarc::driver::{result, sys};
use tailrace_mlx::{Array, Dtype, catch, raise};

use super::gpu::{Gpu, check};
use crate::{Batch, HiddenStates, LayerCache};

/// Starts a kernel or a library call on the stream.
pub type Work = Box<dyn Fn()>;

pub struct CudaGraph {
    executable: sys::CUgraphExec,
    /// The step's description on the device, which is rewritten before each replay.
    pub table: Array,
    pub output: HiddenStates,
    layers: Vec<LayerShape>,
    /// The graph holds their addresses.
    _weights: Vec<Array>,
}

impl CudaGraph {
    /// `work` is what the ops queued for `batch`, and `weights` are the arrays that it reads.
    pub fn capture(
        gpu: &Gpu,
        work: &[Work],
        batch: &Batch<'_>,
        table: Array,
        output: HiddenStates,
        weights: Vec<Array>,
    ) -> Self {
        let layers = batch.sequences[0].layers.iter().map(LayerShape::of).collect();
        let mut executable = ptr::null_mut();
        // SAFETY: the capture is always ended, and its graph is destroyed once it has been instantiated.
        unsafe {
            let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
            check(result::stream::begin_capture(gpu.stream, mode), "capturing a CUDA graph");
            let outcome = catch(|| work.iter().for_each(|work| work()));
            let instantiated = result::stream::end_capture(gpu.stream).and_then(|graph| {
                let status = outcome.is_ok().then(|| sys::cuGraphInstantiateWithFlags(&mut executable, graph, 0));
                let _ = result::graph::destroy(graph);
                status.map_or(Ok(()), sys::CUresult::result)
            });
            outcome.unwrap_or_else(|error| raise(error));
            check(instantiated, "capturing a CUDA graph");
        }
        Self { executable, table, output, layers, _weights: weights }
    }

    /// A replay skips the checks of each op. This makes up for them: it panics unless every KV cache has room for its
    /// token, and the shapes that the ops accepted at the capture.
    pub fn check_fits(&self, batch: &Batch<'_>) {
        for sequence in &batch.sequences {
            let fits = |(layer, shape): (&LayerCache, &LayerShape)| shape.fits(layer, sequence.kv_len);
            let all_fit =
                sequence.layers.len() == self.layers.len() && sequence.layers.iter().zip(&self.layers).all(fits);
            assert!(
                all_fit,
                "a KV cache is full, or differs in shape from those that the CUDA graph was captured with"
            );
        }
    }

    /// # Safety
    /// The table must describe a batch that is alive, has as many sequences as the captured one, and has passed
    /// [`Self::check_fits`].
    pub unsafe fn replay(&self, gpu: &Gpu) {
        // SAFETY: the reserve keeps the activations, this graph keeps the weights, and the caller vouches for the rest.
        check(unsafe { result::graph::launch(self.executable, gpu.stream) }, "replaying a CUDA graph");
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        // SAFETY: the handle is this graph's own, and the driver lets a running one finish.
        let _ = unsafe { result::graph::exec_destroy(self.executable) };
    }
}

/// The types and shapes of one layer's arrays.
struct LayerShape {
    is_recurrent: bool,
    arrays: [Option<(Dtype, Vec<i32>)>; 2],
}

impl LayerShape {
    fn of(layer: &LayerCache) -> Self {
        let (first, second) = layer.arrays();
        let arrays = [Some(first), second].map(|array| array.map(|array| (array.dtype(), array.dims().to_vec())));
        Self { is_recurrent: matches!(layer, LayerCache::Recurrent { .. }), arrays }
    }

    /// Only the capacity of keys and values may differ, and it must be more than `kv_len`.
    fn fits(&self, layer: &LayerCache, kv_len: usize) -> bool {
        let (first, second) = layer.arrays();
        let capacity = first.dim(2);
        let matches = |array: Option<&Array>, captured: &Option<(Dtype, Vec<i32>)>| match (array, captured) {
            (Some(array), Some((dtype, dims))) => {
                let wanted = |(axis, &dim)| if axis == 2 && !self.is_recurrent { capacity as i32 } else { dim };
                array.dtype() == *dtype && array.dims().iter().copied().eq(dims.iter().enumerate().map(wanted))
            }
            (array, captured) => array.is_none() && captured.is_none(),
        };
        self.is_recurrent == matches!(layer, LayerCache::Recurrent { .. })
            && (self.is_recurrent || kv_len < capacity)
            && matches(Some(first), &self.arrays[0])
            && matches(second, &self.arrays[1])
    }
}
