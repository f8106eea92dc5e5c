//! The parts of `attend` that few models use. Each is a constant of the kernels, so the others do not pay for it.

use crate::{Attention, ImageMask, cuda::kernels::Module};

#[derive(Debug, Clone, Copy, Default)]
pub struct Features {
    sinks: bool,
    chunked: bool,
    images: bool,
    long_rope: bool,
    sparse: bool,
}

impl Features {
    pub fn of(spec: &Attention) -> Self {
        Self {
            sinks: spec.sinks.is_some(),
            chunked: spec.chunked,
            images: spec.images != ImageMask::Causal,
            long_rope: spec.rope.as_ref().is_some_and(|rope| rope.short_frequencies.is_some()),
            sparse: false,
        }
    }

    /// For the kernels that read a token's selection.
    pub fn sparse(self) -> Self {
        Self { sparse: true, ..self }
    }

    pub fn define(&self, module: Module) -> Module {
        let constants = [
            ("SINKS", self.sinks),
            ("CHUNKED", self.chunked),
            ("IMAGES", self.images),
            ("LONG_ROPE", self.long_rope),
            ("SPARSE", self.sparse),
        ];
        constants.into_iter().filter(|&(_, is_on)| is_on).fold(module, |module, (name, _)| module.with(name, 1))
    }
}
