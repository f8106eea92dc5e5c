//! FP8 and FP4 matrices, on the CPU against MLX's own modes.

use tailrace_mlx::Dtype;
use tailrace_ops::{Activation, BlockFormat, BlockScaled, Experts, Fused, Linear, Matrix, Storage};

use crate::harness::{DTYPES, Maker, compare_on_cpu, read};

const COLUMNS: usize = 96;
const FORMATS: [BlockFormat; 4] =
    [BlockFormat::Mxfp4, BlockFormat::Nvfp4, BlockFormat::Fp8 { group: 32 }, BlockFormat::Fp8 { group: COLUMNS }];

fn matrix(make: &Maker, leading: &[usize], format: BlockFormat) -> Matrix {
    let array = |(width, dtype): (usize, Dtype)| {
        let shape = [leading, &[width]].concat();
        let bits = (0..shape.iter().product()).map(|_| make.bits());
        match (dtype, format) {
            // With one bit of the exponent clear, none is NaN.
            (Dtype::U32, BlockFormat::Fp8 { .. }) => {
                make.ops.upload(&bits.map(|it| it & !0x0808_0808).collect::<Vec<_>>(), &shape)
            }
            (Dtype::U32, _) => make.ops.upload(&bits.collect::<Vec<_>>(), &shape),
            (Dtype::U8, BlockFormat::Mxfp4) => {
                make.ops.upload(&bits.map(|it| 121 + it as u8 % 3).collect::<Vec<_>>(), &shape)
            }
            (Dtype::U8, _) => make.ops.upload(&bits.map(|it| 90 + it as u8 % 16).collect::<Vec<_>>(), &shape),
            _ => make.array(&shape, 1e-3, 5e-4, Dtype::F32),
        }
    };
    make.arranged(Storage::BlockScaled(BlockScaled {
        format,
        arrays: format.arrays(COLUMNS).into_iter().map(array).collect(),
    }))
}

#[test]
fn joined_stacked_and_routed_matmuls() {
    compare_on_cpu(&DTYPES[..2], |comparison| {
        for (format, count) in FORMATS.into_iter().flat_map(|format| [1, 40].map(|count| (format, count))) {
            comparison.case(format!("{count} tokens, {format:?}"), |make| {
                let x = make.tokens(count, COLUMNS);
                let joined =
                    Linear::new(vec![matrix(make, &[21], format), matrix(make, &[16], BlockFormat::Nvfp4)], None);
                let by_head =
                    make.ops.linear_by_head(&make.tokens(count, 3 * COLUMNS), &matrix(make, &[3, 20], format));
                let experts = Experts {
                    gate_up: Linear::new(vec![matrix(make, &[4, 2 * COLUMNS], format)], None),
                    down: matrix(make, &[4, COLUMNS], format),
                    lora: Default::default(),
                    biases: None,
                    activation: Activation::Silu,
                };
                let chosen: Vec<u32> = (0..2 * count as u32).map(|at| at * 3 % 4).collect();
                let waves = &mut std::iter::once(make.ops.upload(&chosen, &[count, 2]));
                let weights = make.array(&[count, 2], 0.5, 0.4, Dtype::F32);
                let routed = make.ops.experts(&x, &weights, waves, &experts, 1.0, &x);
                [make.ops.linear(&x, &joined, Fused::default()), by_head, routed].iter().map(read).collect()
            });
        }
    });
}
