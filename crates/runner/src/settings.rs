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

    pub(crate) fn load_options(&self) -> LoadOptions {
        let longest_sequence = self.load.longest_sequence.into_iter().chain(self.max_kv_size).min();
        LoadOptions { longest_sequence, ..self.load.clone() }
    }

    /// In the portable form, if the tuned one lacks something that the model needs.
    pub(crate) fn ops(&self, checkpoint: &Checkpoint) -> anyhow::Result<Ops> {
        let dtype = self.dtype.unwrap_or_else(|| checkpoint.dtype());
        let ops = |form| tailrace_mlx::catch(|| Ops::new(self.device, form, dtype, self.threads));
        if self.device != Device::Cuda || self.form != Form::Tuned {
            return Ok(ops(self.form)?);
        }
        let portable = ops(Form::Portable)?;
        let footprint = dry_run(checkpoint, &portable, &self.load_options())?.footprint;
        if footprint.has_fine_scales {
            tracing::warn!(
                "the tuned CUDA ops cannot read this checkpoint's f32 scales or groups of 16, so it runs in the slower portable form"
            );
            return Ok(portable);
        }
        let tuned = ops(Form::Tuned)?;
        let missing: Vec<_> = footprint.extensions.into_iter().filter(|&it| !tuned.implements(it)).collect();
        if missing.is_empty() {
            return Ok(tuned);
        }
        tracing::warn!(
            "the tuned CUDA ops lack {missing:?}, which this model needs, so it runs in the slower portable form"
        );
        Ok(portable)
    }
}
