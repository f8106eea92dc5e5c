//! What the CUDA ops share: the GPU, its kernels and memory, and the step that is under way.

use std::{
    cell::{Cell, RefCell},
    collections::HashSet,
};

use bytemuck::Zeroable;
use tailrace_mlx::{Array, Dtype};

use super::{
    attention::DevicePlan,
    blas::{Blas, WORKSPACE_BYTES},
    block_tables::DeviceTables,
    gpu::Gpu,
    graph::{Recording, Variant},
    kernels::{Kernels, Module},
    launch::Launch,
    layout::Epilogue,
    lora::AdapterSlots,
    memory::Allocator,
    pinned::PinnedBuffers,
    step::GraphKey,
    table::Table,
};
use crate::HiddenStates;

pub(crate) struct Cuda {
    pub(super) gpu: Gpu,
    pub(super) dtype: Dtype,
    /// Of the step that is under way.
    pub(super) table: Cell<Table>,
    pub(super) plans: RefCell<Vec<DevicePlan>>,
    pub(super) block_tables: RefCell<DeviceTables>,
    /// While a step is recorded for a graph, its work goes here rather than to the stream.
    pub(super) recording: RefCell<Option<Recording>>,
    /// Its number and its graph. All graphs share their activations' memory, so only this one's are intact.
    pub(super) last_replay: Cell<Option<(u64, GraphKey)>>,
    pub(super) adapter_slots: AdapterSlots,
    pub(super) kernels: Kernels,
    /// The matrix formats and shapes whose kernels have been sent to the compiler.
    pub(super) formats: RefCell<HashSet<Module>>,
    pub(super) rounds_activations: Cell<bool>,
    pub(super) fallbacks: Cell<usize>,
    logged_fallbacks: RefCell<HashSet<String>>,
    pub(super) blas: Blas,
    pub(super) pinned_buffers: PinnedBuffers,
    pub(super) allocator: Allocator,
}

pub(super) fn grouping_module() -> Module {
    Module::new("grouping.cu").with("BITS", 0)
}

pub(super) fn finish_module(epilogue: &Epilogue) -> Module {
    epilogue.specialize(Module::new("finish.cu"))
}

impl Cuda {
    /// None, with a warning that says why, if this GPU or its libraries cannot run the kernels.
    pub fn new(dtype: Dtype) -> Option<Self> {
        let warn =
            |error: &_| tracing::warn!(%error, "the tuned CUDA kernels cannot run, so the slower portable ops will");
        tailrace_mlx::catch(|| Self::set_up(dtype)).inspect_err(warn).ok()
    }

    fn set_up(dtype: Dtype) -> Self {
        let gpu = Gpu::of_this_thread();
        let allocator = Allocator::new(gpu);
        let cuda = Self {
            gpu,
            dtype,
            table: Cell::default(),
            plans: RefCell::default(),
            block_tables: RefCell::default(),
            recording: RefCell::default(),
            last_replay: Cell::default(),
            adapter_slots: AdapterSlots::default(),
            kernels: Kernels::new(gpu, dtype),
            formats: RefCell::default(),
            rounds_activations: Cell::new(false),
            fallbacks: Cell::new(0),
            logged_fallbacks: RefCell::default(),
            blas: Blas::new(dtype, allocator.array(&[WORKSPACE_BYTES], Dtype::U8)),
            pinned_buffers: PinnedBuffers::default(),
            allocator,
        };
        // These depend on no model, so they compile while it loads.
        let usual = [finish_module(&Epilogue::zeroed()), grouping_module()];
        for module in ["sample.cu", "logprobs.cu"].map(Module::new).iter().chain(&usual) {
            cuda.kernels.prepare(module);
        }
        // Load one now, so that a driver that cannot run NVRTC's output is found at start.
        cuda.kernels.get(&Module::new("copies.cu"), c"select_rows");
        cuda.kernels.load_wanted();
        cuda
    }

    pub(super) fn is_recording(&self) -> bool {
        self.recording.borrow().is_some()
    }

    /// Memory for an op's results, or for its own use.
    pub(super) fn scratch(&self, shape: &[usize], dtype: Dtype) -> Array {
        if self.is_recording() {
            self.allocator.reserved_array(shape, dtype)
        } else {
            self.allocator.array(shape, dtype)
        }
    }

    pub(super) fn output(&self, count: usize, width: usize, dtype: Dtype) -> HiddenStates {
        HiddenStates::new(self.scratch(&[count, width], dtype))
    }

    pub(super) fn enqueue(&self, work: impl Fn() + 'static) {
        match &mut *self.recording.borrow_mut() {
            Some(recording) => recording.push((None, Box::new(work))),
            None => {
                self.kernels.load_wanted();
                work();
            }
        }
    }

    /// # Safety
    /// As for [`Launch::start`]. The arrays need to be alive only now: memory that is dropped afterwards is reused only
    /// by later work on the same stream.
    pub(super) unsafe fn launch(&self, launch: Launch) {
        let gpu = self.gpu;
        // SAFETY: the contract is the same.
        self.enqueue(move || unsafe { launch.start(&gpu) });
    }

    /// Adds launches to one variant of the step that is being recorded.
    ///
    /// # Safety
    /// As for [`Self::launch`].
    pub(super) unsafe fn record(&self, variant: Variant, launches: Vec<Launch>) {
        let gpu = self.gpu;
        // SAFETY: the contract is the same.
        let work = move || launches.iter().for_each(|launch| unsafe { launch.start(&gpu) });
        self.recording.borrow_mut().as_mut().expect("a step is being recorded").push((Some(variant), Box::new(work)));
    }

    /// Counts a call whose shape does not suit the tensor-core kernels, and logs each such shape once.
    pub(super) fn note_fallback(&self, shape: String) {
        self.fallbacks.update(|count| count + 1);
        if self.logged_fallbacks.borrow_mut().insert(shape.clone()) {
            tracing::warn!("{shape} does not suit the fast CUDA kernels, so it runs on a slower general one");
        }
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        let _ = self.gpu.synchronize();
    }
}
