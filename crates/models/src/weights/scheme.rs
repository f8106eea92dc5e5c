//! How a matrix is held in memory. File formats are sources that yield these schemes, and kernels know nothing else.

use tailrace_mlx::Dtype;
use tailrace_ops::BlockFormat;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum QuantScheme {
    Dense,
    /// A weight is `scale * code + bias`, with a scale and a bias of type `scales` for each `group` along a row.
    Affine {
        bits: usize,
        group: usize,
        scales: Dtype,
    },
    /// FP8, MXFP4, NVFP4, or integers with their scales stored compactly.
    BlockScaled(BlockFormat),
}

impl QuantScheme {
    /// The width and type of each array that holds such a matrix in a model of precision `dtype`.
    pub fn arrays(self, columns: usize, dtype: Dtype) -> Vec<(usize, Dtype)> {
        match self {
            Self::Dense => vec![(columns, dtype)],
            Self::Affine { bits, group, scales } => {
                vec![(columns * bits / 32, Dtype::U32), (columns / group, scales), (columns / group, scales)]
            }
            Self::BlockScaled(format) => format.arrays(columns),
        }
    }
}
