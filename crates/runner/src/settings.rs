//! How a model is to be run.

use tailrace_mlx::{Dtype, device::Device};
use tailrace_models::{Checkpoint, LoadOptions, dry_run};
use tailrace_ops::{Form, KvFormat, Ops};

#[derive(Debug, Clone)]
pub struct Settings {
    pub device: Device,
    pub form: Form,
    /// `None` keeps the checkpoint's.
    pub dtype: Option<Dtype>,
    pub threads: usize,
    /// Its expert slots, if none are given, follow from the memory limit.
    pub load: LoadOptions,
    /// `None` takes a safe share of the device or the container.
    pub memory_limit: Option<usize>,
    pub prefill_chunk_size: usize,
    /// `None` is a modest number, or on a GPU with its own memory, as many as that has room for.
    pub max_sequences: Option<usize>,
    /// The scheduler's cap on a sequence's entries, which decides how many sliding blocks one needs.
    pub max_kv_size: Option<usize>,
    /// Eight quantises keys and values. `None` keeps them in the model's precision.
    pub kv_bits: Option<usize>,
}

impl Settings {
    pub(crate) fn kv_format(&self) -> KvFormat {
        if self.kv_bits.is_some() { KvFormat::Affine8 } else { KvFormat::Float }
    }

    /// Elsewhere other programs want the same memory, so defaults stay modest.
    pub(crate) fn has_own_memory(&self) -> bool {
        self.device == Device::Cuda
    }

    pub(crate) fn ops(&self, checkpoint: &Checkpoint) -> anyhow::Result<Ops> {
        let dtype = self.dtype.unwrap_or_else(|| checkpoint.dtype());
        let ops = |form| tailrace_mlx::catch(|| Ops::new(self.device, form, dtype, self.threads));
        if self.device == Device::Cuda && self.form == Form::Tuned {
            let portable = ops(Form::Portable)?;
            if dry_run(checkpoint, &portable, &self.load)?.footprint.has_fine_scales {
                tracing::warn!(
                    "the tuned CUDA ops cannot read this checkpoint's f32 scales or groups of 16, so it runs in the slower portable form"
                );
                return Ok(portable);
            }
        }
        Ok(ops(self.form)?)
    }
}
