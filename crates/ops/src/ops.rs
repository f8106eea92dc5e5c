//! Choosing a back end, and getting data in and out of it.

use std::{
    cell::{OnceCell, RefCell},
    ops::Range,
    rc::Rc,
};

use tailrace_mlx::{
    Array, Dtype, Element, Node,
    device::{Device, Memory},
};
use tailrace_types::{KvCacheSpec, PoolSize};

use crate::{
    Download, GraphKind, HostTimes, KvCache, KvFormat, LayerCacheSpec, Matrix, Rope, RouterTap, backend::Backend,
    portable::Portable, trace::Trace,
};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Tuned,
    Portable,
}

/// The ops, in one form on one device. It belongs to the thread that made it, and clones share everything.
///
/// Failures unwind to the nearest `tailrace_mlx::catch`.
#[derive(Clone)]
pub struct Ops {
    pub(crate) backend: Rc<dyn Backend>,
    pub(crate) trace: Rc<Trace>,
    pub(crate) router_tap: Rc<RefCell<Option<RouterTap>>>,
    device: Device,
    form: Form,
    dtype: Dtype,
}

impl Ops {
    /// `dtype` is the precision of matrices and cached entries. A device with no tuned form gets the portable one.
    pub fn new(device: Device, form: Form, dtype: Dtype, threads: usize) -> Self {
        device.select();
        let tuned = if form == Form::Tuned { tuned_backend(device, dtype, threads) } else { None };
        let form = if tuned.is_some() { Form::Tuned } else { Form::Portable };
        let backend = tuned.unwrap_or_else(|| Rc::new(Portable::new(dtype)));
        Self { backend, trace: Rc::default(), router_tap: Rc::default(), device, form, dtype }
    }

    pub fn device(&self) -> Device {
        self.device
    }

    pub fn form(&self) -> Form {
        self.form
    }

    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    pub fn activation_dtype(&self) -> Dtype {
        self.backend.activation_dtype()
    }

    pub fn vector_dtype(&self) -> Dtype {
        self.backend.vector_dtype()
    }

    /// The most bytes that `attend` takes for scores, however long the sequence.
    pub fn attention_workspace(&self) -> usize {
        self.backend.attention_workspace()
    }

    pub fn zeros(&self, shape: &[usize], dtype: Dtype) -> Array {
        self.backend.zeros(shape, dtype)
    }

    /// Evaluates the result of stock ops and moves it to where this form keeps its weights.
    pub fn adopt(&self, array: &Array) -> Array {
        self.backend.adopt(array)
    }

    /// Lets `fill` write byte ranges of arrays that came from [`Self::zeros`], after the ops so far and before later
    /// ones.
    ///
    /// # Safety
    /// No host slice of those arrays may be alive, and `fill` may reach them only through its argument.
    #[allow(unsafe_code)]
    pub unsafe fn overwrite(&self, regions: &[(&Array, Range<usize>)], mut fill: impl FnMut(Vec<&mut [u8]>)) {
        assert!(regions.iter().all(|(array, range)| range.start <= range.end && range.end <= array.bytes()));
        // SAFETY: the contract is the same.
        unsafe { self.backend.overwrite(regions, &mut fill) };
    }

    /// Lets this form move the weights within members of a matrix that have just been written, to read them faster.
    /// Once one member has been through this, every member must go through it once after each time that it is written.
    ///
    /// # Safety
    /// No host slice of its arrays may be alive.
    #[allow(unsafe_code)]
    pub unsafe fn arrange(&self, matrix: &Matrix, members: &[usize]) {
        // SAFETY: the contract is the same.
        matrix.is_arranged.set(unsafe { self.backend.arrange(matrix, members) });
    }

    #[allow(unsafe_code)]
    pub fn upload<T: Element>(&self, values: &[T], shape: &[usize]) -> Array {
        let array = self.zeros(shape, T::DTYPE);
        let copy = |mut bytes: Vec<&mut [u8]>| bytes[0].copy_from_slice(bytemuck::cast_slice(values));
        // SAFETY: the array is new, so nothing has borrowed it.
        unsafe { self.overwrite(&[(&array, 0..array.bytes())], copy) };
        array
    }

    /// Uploads values and rounds them to a floating-point type.
    pub fn upload_as(&self, values: &[f32], shape: &[usize], dtype: Dtype) -> Array {
        fn rounded<T>(values: &[f32], round: fn(f32) -> T) -> Vec<T> {
            values.iter().copied().map(round).collect()
        }
        match dtype {
            Dtype::Bf16 => self.upload(&rounded(values, half::bf16::from_f32), shape),
            Dtype::F16 => self.upload(&rounded(values, half::f16::from_f32), shape),
            _ => self.upload(values, shape),
        }
    }

    /// See [`Rope`] for the arguments.
    pub fn rope(&self, frequencies: &[f32], axes: &[u32], first: usize, interleaved: bool, scale: f32) -> Rope {
        assert!(frequencies.len() == axes.len() && axes.iter().all(|&axis| axis < 3), "each pair needs an axis");
        let frequencies = self.upload(frequencies, &[axes.len()]);
        let axes = self.upload(axes, &[axes.len()]);
        Rope {
            frequencies,
            short_frequencies: None,
            short_scale: scale,
            axes,
            first,
            interleaved,
            scale,
            periods: OnceCell::new(),
        }
    }

    /// Starts copying arrays to the host as four-byte words, behind every op so far.
    pub fn download(&self, arrays: Vec<Array>) -> Box<dyn Download> {
        assert!(arrays.iter().all(|array| array.bytes().is_multiple_of(4)), "cannot download {arrays:?}");
        self.backend.download(arrays)
    }

    /// Since the last call.
    pub fn take_times(&self) -> HostTimes {
        self.trace.times.take()
    }

    /// Runs `work` and lists what it ran: one node for each tuned op, and each of MLX's own.
    pub fn traced<T>(&self, work: impl FnOnce() -> T) -> (T, Vec<Node>) {
        self.trace.around(work)
    }

    /// Passes the logits of every later `route` through `tap`. That waits for the device, so steps run eagerly.
    pub fn tap_routers(&self, tap: RouterTap) {
        self.router_tap.replace(Some(tap));
    }

    pub fn memory(&self) -> Memory {
        self.backend.memory()
    }

    /// Keeps at most `pool` freed bytes for reuse, and no more than fit under `total`.
    pub fn limit_memory(&self, total: usize, pool: usize) {
        self.backend.limit_memory(total, pool);
    }

    /// The rows of the steps to run at start, in this order, so that no later step of this kind has to be captured.
    pub fn graph_sizes(&self, kind: GraphKind, most_rows: usize) -> Vec<usize> {
        self.backend.graph_sizes(kind, most_rows)
    }

    /// Lets `linear` round many tokens' inputs to FP8, where its matrix is FP8 with a scale for each row. False if this
    /// form cannot.
    pub fn quantize_activations(&self) -> bool {
        self.backend.quantize_activations()
    }

    /// How many op calls have taken a slow general kernel, because their shapes do not suit the fast one.
    pub fn fallbacks(&self) -> usize {
        self.backend.fallbacks()
    }

    /// Whether a failure has left the device unusable.
    pub fn is_lost(&self) -> bool {
        self.backend.is_lost()
    }
}

// The cache knows only a form's store, since the ops depend on the cache.
impl KvCache {
    /// Tuned forms reserve the whole pool now. The portable form allocates as higher ids come into use.
    pub fn new(ops: &Ops, specs: &[LayerCacheSpec], format: KvFormat, size: PoolSize) -> Self {
        Self::in_store(ops.backend.clone(), ops.dtype, specs, format, size)
    }
}

impl LayerCacheSpec {
    pub fn total(layers: &[Self], format: KvFormat, ops: &Ops) -> KvCacheSpec {
        Self::bytes(layers, format, ops.dtype, ops.activation_dtype())
    }
}

fn tuned_backend(device: Device, dtype: Dtype, threads: usize) -> Option<Rc<dyn Backend>> {
    match device {
        Device::Cpu => Some(Rc::new(crate::cpu::Cpu::new(dtype, threads))),
        Device::Cuda => Some(Rc::new(crate::cuda::Cuda::new(dtype)?)),
        Device::Metal => None,
    }
}
