//! Quantised matrices that are smaller than the affine scheme could make them with no loss.

use tailrace_mlx::{Array, Dtype, device::Device};

use crate::{Form, Ops};

/// Each has codes in u32 words, as a little-endian bit stream along each row, and then the arrays named here.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BlockFormat {
    /// E4M3, and an f32 scale for each group: a power of two from 32 up, or the whole row.
    Fp8 { group: usize },
    /// E2M1, and an E8M0 scale for each 32.
    Mxfp4,
    /// E2M1, an E4M3 scale for each 16, and an f32 one for each row. That is the global scale of the matrix that the
    /// row came from, so matrices can be joined and stacked.
    Nvfp4,
    /// Integers whose middle code is zero, and an f16 scale for each 32.
    Symmetric { bits: usize },
    /// Integers whose scales are stored for each [`Self::SUPERBLOCK`] as an f16, and then a signed byte for each group
    /// that multiplies it. Biases are stored in the same way. Without them, the middle code is zero.
    Superblocks { bits: usize, group: usize, has_biases: bool },
}

#[derive(Debug, Clone)]
pub struct BlockScaled {
    pub format: BlockFormat,
    /// As [`BlockFormat::arrays`] lists them.
    pub arrays: Vec<Array>,
}

impl BlockFormat {
    pub const SUPERBLOCK: usize = 256;

    pub fn bits(self) -> usize {
        match self {
            Self::Fp8 { .. } => 8,
            Self::Mxfp4 | Self::Nvfp4 => 4,
            Self::Symmetric { bits } | Self::Superblocks { bits, .. } => bits,
        }
    }

    /// The weights that share a scale.
    pub fn group(self) -> usize {
        match self {
            Self::Mxfp4 | Self::Symmetric { .. } => 32,
            Self::Nvfp4 => 16,
            Self::Fp8 { group } | Self::Superblocks { group, .. } => group,
        }
    }

    /// The width and type of each array that holds a matrix with this many columns.
    pub fn arrays(self, columns: usize) -> Vec<(usize, Dtype)> {
        let groups = columns / self.group();
        let factors = match self {
            Self::Fp8 { .. } => vec![(groups, Dtype::F32)],
            Self::Mxfp4 => vec![(groups, Dtype::U8)],
            Self::Nvfp4 => vec![(groups, Dtype::U8), (1, Dtype::F32)],
            Self::Symmetric { .. } => vec![(groups, Dtype::F16)],
            Self::Superblocks { has_biases, .. } => {
                let bytes = groups + columns / Self::SUPERBLOCK * Dtype::F16.size();
                vec![(bytes, Dtype::U8); 1 + usize::from(has_biases)]
            }
        };
        [vec![(columns * self.bits() / 32, Dtype::U32)], factors].concat()
    }
}

impl BlockScaled {
    pub fn columns(&self) -> usize {
        self.arrays[0].dim(-1) * 32 / self.format.bits()
    }

    /// The same format, with each array transformed.
    pub(crate) fn map(&self, transform: impl FnMut(&Array) -> Array) -> Self {
        Self { format: self.format, arrays: self.arrays.iter().map(transform).collect() }
    }
}

impl Ops {
    /// Whether a matrix with this many columns may be given in this format. If not, it is widened while it loads.
    pub fn reads(&self, format: BlockFormat, columns: usize) -> bool {
        match (self.device(), format) {
            _ if self.form() == Form::Tuned => true,
            // There the portable form avoids MLX's quantised matmuls, which are slow to compile.
            (Device::Cuda, _) => false,
            (_, BlockFormat::Mxfp4 | BlockFormat::Nvfp4) => true,
            // Stock MLX has no matmul for f32 scales along a row, so every step would widen the whole matrix.
            (device, BlockFormat::Fp8 { group }) => group == columns || device == Device::Cpu,
            _ => false,
        }
    }
}
