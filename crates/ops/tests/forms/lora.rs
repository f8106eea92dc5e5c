//! Adapters inside `linear`, on the CPU against the portable form.

use tailrace_mlx::Dtype;
use tailrace_ops::{Activation, Batch, Fused, Linear, Lora, LoraSpan};
use tailrace_types::AdapterId;

use crate::harness::{Maker, compare_on_cpu, no_cache, read, sequences};

const INPUTS: usize = 128;
const OUTPUTS: usize = 2200;

/// Its spans end inside vectors and blocks, one is longer than a task, and one has no weights.
fn adapter(make: &Maker, id: u8, rank: usize, is_dora: bool) -> Lora {
    let up = |outputs: usize| Some(make.array(&[rank, outputs], 0.0, 0.3, make.ops.dtype()));
    let spans = [(0..37, 0, up(37)), (37..100, 0, None), (100..OUTPUTS, rank, up(OUTPUTS - 100))];
    Lora {
        adapter: AdapterId([id; 32]),
        down: make.matrix(&[2 * rank, INPUTS], None),
        spans: spans.map(|(outputs, first_rank, up)| LoraSpan { outputs, first_rank, up }).into(),
        scale: is_dora.then(|| make.vector(OUTPUTS, 1.0)),
        bias: is_dora.then(|| make.vector(OUTPUTS, 0.0)),
    }
}

#[test]
fn adapters_come_before_the_activation_in_any_format_and_batch() {
    let batches: [&[(usize, usize)]; 2] = [&[(0, 1); 4], &[(0, 2), (0, 19), (0, 1), (0, 3), (0, 18)]];
    compare_on_cpu(&[Dtype::F32, Dtype::Bf16], |comparison| {
        for formats in [[None; 2], [Some((4, 64)); 2], [Some((8, 32)), None]] {
            for lengths in batches {
                comparison.case(format!("{formats:?} over {lengths:?}"), |make| {
                    let parts = formats.map(|format| make.matrix(&[OUTPUTS / 2, INPUTS], format)).into();
                    let lora = vec![adapter(make, 1, 6, false), adapter(make, 2, 1, true)];
                    let linear = Linear { lora, ..Linear::new(parts, Some(make.vector(OUTPUTS, 0.0))) };
                    let mut cache = no_cache(&make.ops);
                    let mut batch = Batch::new(&mut cache);
                    batch.sequences = sequences(lengths);
                    // The third adapter does not change this matmul.
                    for (sequence, id) in batch.sequences.iter_mut().zip([Some(2), Some(1), None, Some(3), Some(2)]) {
                        sequence.adapter = id.map(|id| AdapterId([id; 32]));
                        batch.positions.resize(sequence.rows.end, [0; 3]);
                    }
                    let x = make.tokens(batch.token_count(), INPUTS).of_batch(&batch);
                    let norm = make.norm(false, INPUTS, INPUTS);
                    let activation = Some(Activation::Silu);
                    let gated = Fused { norm: Some(&norm), activation, gated: true, ..Fused::default() };
                    let some = make.ops.select_rows(&x, &[3, 0]);
                    [(&x, gated), (&x, Fused::default()), (&some, Fused::default())]
                        .map(|(x, fused)| read(&make.ops.linear(x, &linear, fused)))
                        .into()
                });
            }
        }
    });
}
