//! The format of a weight matrix, as the constants that its kernels are compiled with.

use tailrace_mlx::Dtype;

use super::kernels::Module;
use crate::{BlockFormat, Matrix, Storage};

/// `FORMAT` in `cpp/cuda/formats.cuh`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Dense too, with no bits.
    Affine,
    F32Affine,
    Fp8,
    Fp8ByRow,
    Mxfp4,
    Nvfp4,
    Symmetric,
    Superblocks,
    SymmetricSuperblocks,
}

#[derive(Debug, Clone, Copy)]
pub struct Format {
    pub kind: Kind,
    pub bits: usize,
    /// The weights that share a scale, or 32 if a row has one scale or none.
    pub group: usize,
}

impl Format {
    pub fn of(matrix: &Matrix) -> Self {
        match &matrix.storage {
            Storage::Dense(_) => Self { kind: Kind::Affine, bits: 0, group: 32 },
            Storage::Quantized(quantized) => {
                let kind = if quantized.scales.dtype() == Dtype::F32 { Kind::F32Affine } else { Kind::Affine };
                Self { kind, bits: quantized.bits, group: quantized.group }
            }
            Storage::BlockScaled(blocks) => Self::of_blocks(blocks.format, blocks.columns()),
        }
    }

    fn of_blocks(format: BlockFormat, columns: usize) -> Self {
        let kind = match format {
            BlockFormat::Fp8 { group } if group == columns => Kind::Fp8ByRow,
            BlockFormat::Fp8 { .. } => Kind::Fp8,
            BlockFormat::Mxfp4 => Kind::Mxfp4,
            BlockFormat::Nvfp4 => Kind::Nvfp4,
            BlockFormat::Symmetric { .. } => Kind::Symmetric,
            BlockFormat::Superblocks { has_biases: true, .. } => Kind::Superblocks,
            BlockFormat::Superblocks { has_biases: false, .. } => Kind::SymmetricSuperblocks,
        };
        Self { kind, bits: format.bits(), group: if kind == Kind::Fp8ByRow { 32 } else { format.group() } }
    }

    /// `PAIRED` in `cpp/cuda/formats.cuh`.
    pub fn is_paired(self) -> bool {
        self.kind == Kind::Affine && self.group >= 32
    }

    /// The columns whose scales are stored together.
    pub fn record_columns(self) -> usize {
        match self.kind {
            Kind::Superblocks | Kind::SymmetricSuperblocks => BlockFormat::SUPERBLOCK,
            _ => self.group,
        }
    }

    /// A source file, compiled for this format.
    pub fn module(self, file: &'static str) -> Module {
        Module::new(file).with("FORMAT", self.kind as usize).with("BITS", self.bits).with("GROUP", self.group)
    }
}

/// Zero for a dense matrix.
pub fn bits(matrix: &Matrix) -> usize {
    Format::of(matrix).bits
}

/// A source file, compiled for the matrix's format.
pub fn for_format(file: &'static str, matrix: &Matrix) -> Module {
    Format::of(matrix).module(file)
}
