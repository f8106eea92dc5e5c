//! How a model is to be run.

use tailrace_mlx::{
    Dtype,
    device::{self, Device},
};
use tailrace_models::{Checkpoint, LoadOptions};
use tailrace_ops::{Form, KvFormat, Ops};

use crate::Speculation;

/// The most that freed buffers take on a CPU.
pub(crate) const CPU_POOL_BYTES: usize = 24 << 20;

#[derive(Debug, Clone)]
pub struct Settings {
    pub device: Device,
    pub form: Form,
    /// `None` keeps the checkpoint's, if the device has it.
    pub dtype: Option<Dtype>,
    pub threads: usize,
    /// Its expert slots, if none are given, follow from the memory limit.
    pub load: LoadOptions,
    /// `None` takes a safe share of the device or the container.
    pub memory_limit: Option<usize>,
    /// The whole limit, if other models share it. `memory_limit` is then this model's part.
    pub shared_limit: Option<usize>,
    pub prefill_chunk_size: usize,
    /// `None` is a modest number, or on a GPU with its own memory, as many as that has room for.
    pub max_sequences: Option<usize>,
    /// The scheduler's cap on a sequence's entries, which decides how many sliding blocks one needs.
    pub max_kv_size: Option<usize>,
    /// Eight quantises keys and values. `None` keeps them in the model's precision.
    pub kv_bits: Option<usize>,
    /// Whether matmuls of many tokens may round their inputs to FP8, as [`Ops::quantize_activations`] describes.
    pub quantizes_activations: bool,
    pub speculation: Speculation,
}

impl Settings {
    /// The precision that the model runs in.
    pub fn dtype_of(&self, checkpoint: &Checkpoint) -> anyhow::Result<Dtype> {
        let lacks_bf16 = tailrace_mlx::catch(|| self.device.lacks_bf16())?;
        Ok(self.dtype.unwrap_or_else(|| if lacks_bf16 { checkpoint.dtype_without_bf16() } else { checkpoint.dtype() }))
    }

    pub(crate) fn kv_format(&self) -> KvFormat {
        if self.kv_bits.is_some() { KvFormat::Affine8 } else { KvFormat::Float }
    }

    /// Elsewhere other programs want the same memory, so defaults stay modest.
    pub(crate) fn has_own_memory(&self) -> bool {
        self.device == Device::Cuda
    }

    pub(crate) fn load_options(&self) -> LoadOptions {
        let longest_sequence = self.load.longest_sequence.into_iter().chain(self.max_kv_size).min();
        let meanwhile = self.shared_limit.map(|_| tailrace_engine::give_way as fn());
        LoadOptions { longest_sequence, meanwhile, ..self.load.clone() }
    }

    /// Tells the device a model's `limit`, of which `program` is not arrays and `pool` may be freed ones. It may unwind.
    pub(crate) fn limit_memory(&self, ops: &Ops, limit: usize, program: usize, pool: usize) {
        // MLX's limits are the whole process's, but the tuned CUDA ops give each model a pool of its own.
        let has_own_pool = self.device == Device::Cuda && ops.form() == Form::Tuned;
        let limit = self.shared_limit.filter(|_| !has_own_pool).unwrap_or(limit);
        ops.limit_memory(limit.saturating_sub(program), self.shared_pool().unwrap_or(pool));
        if self.device == Device::Metal {
            device::wire_memory(limit.min(self.device.usable_memory().unwrap_or(0)));
        }
    }

    /// Models that share a CPU share MLX's pool of freed buffers, so they must agree on its size.
    pub(crate) fn shared_pool(&self) -> Option<usize> {
        (self.shared_limit.is_some() && self.device == Device::Cpu).then_some(CPU_POOL_BYTES)
    }

    pub(crate) fn ops(&self, checkpoint: &Checkpoint) -> anyhow::Result<Ops> {
        self.ops_in(self.dtype_of(checkpoint)?)
    }

    pub(crate) fn ops_in(&self, dtype: Dtype) -> anyhow::Result<Ops> {
        Ok(tailrace_mlx::catch(|| Ops::new(self.device, self.form, dtype, self.threads))?)
    }
}
