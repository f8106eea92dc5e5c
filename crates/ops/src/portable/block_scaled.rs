//! FP8 and FP4 matrices, through MLX's floating-point modes. Those have no f32 scales, so these multiply the result.

use tailrace_mlx::{Array, Dtype, Microscaled};

use crate::{BlockFormat, BlockScaled};

/// One, as E8M0.
const UNIT_SCALE: u8 = 127;

/// In f32.
pub fn dequantize(matrix: &BlockScaled) -> Array {
    let (codes, scales) = parts(matrix);
    let values = codes.dequantize().cast(Dtype::F32);
    let Some(scales) = scales else { return values };
    let groups = values.reshape(&[scales.size(), values.size() / scales.size()]);
    (groups * scales.reshape(&[scales.size(), 1])).reshape(&values.shape())
}

/// Multiplies by the transpose of the matrix, or of the members of a stack that `indices` name, which may be sorted.
/// The result has the precision of `x`.
pub fn multiply(x: &Array, matrix: &BlockScaled, indices: Option<(&Array, bool)>) -> Array {
    let (codes, scales) = parts(matrix);
    let Some(scales) = scales else { return codes.multiply(x, indices) };
    let transposed = |array: &Array| array.transpose(if array.rank() == 2 { &[1, 0] } else { &[0, 2, 1] });
    if scales.dim(-1) > 1 {
        let wide = x.cast(Dtype::F32);
        let weights = transposed(&dequantize(matrix));
        let y = indices.map_or_else(|| wide.matmul(&weights), |(at, sorted)| wide.gather_matmul(&weights, at, sorted));
        return y.cast(x.dtype());
    }
    // Until they are scaled, the sums would overflow f16.
    let wide = if x.dtype() == Dtype::F16 { x.cast(Dtype::F32) } else { x.clone() };
    let by_output = indices.map_or_else(|| transposed(scales), |(at, _)| transposed(scales).take(at, 0));
    (codes.multiply(&wide, indices) * by_output).cast(x.dtype())
}

/// What stock MLX reads, and any f32 scales beyond that.
fn parts(matrix: &BlockScaled) -> (Microscaled, Option<&Array>) {
    let BlockScaled { format, arrays } = matrix;
    let stock = |scales, group| Microscaled { words: arrays[0].clone(), scales, bits: format.bits(), group };
    match format {
        BlockFormat::Mxfp4 | BlockFormat::Nvfp4 => (stock(arrays[1].clone(), format.group()), arrays.get(2)),
        BlockFormat::Fp8 { .. } => {
            let mut shape = arrays[0].shape();
            *shape.last_mut().expect("a matrix has columns") = matrix.columns() / 32;
            (stock(Array::zeros(&shape, Dtype::U8) + Array::from_slice(&[UNIT_SCALE], &[1]), 32), Some(&arrays[1]))
        }
        other => panic!("the portable form cannot read {other:?}"),
    }
}
