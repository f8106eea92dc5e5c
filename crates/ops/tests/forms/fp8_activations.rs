//! `linear` with its inputs rounded to FP8. The oracle is the portable form, given inputs that are rounded here.

use tailrace_mlx::Dtype;
use tailrace_ops::{Activation, AroundNorm, Fused, HiddenStates, Linear};

use crate::{
    encodings::Encoding::Fp8ByRow,
    harness::{Maker, portable, read, tuned},
};

const COLUMNS: usize = 1056;
const ROWS: usize = 48;

/// To three bits after the leading one, with the largest of the row at 448.
fn rounded(row: &[f32]) -> Vec<f32> {
    let scale = row.iter().fold(f32::MIN_POSITIVE, |most, value| value.abs().max(most)) / 448.0;
    let round = |value: &f32| {
        let spacing = ((value / scale).abs().log2().floor().max(-6.0) - 3.0).exp2();
        (value / scale / spacing).round_ties_even() * spacing * scale
    };
    row.iter().map(round).collect()
}

/// `by_hand` rounds the inputs before they reach the op.
fn outputs(make: &Maker, count: usize, by_hand: bool) -> Vec<f32> {
    let linear = Linear::new(vec![Fp8ByRow.matrix(make, &[ROWS, COLUMNS])], Some(make.vector(ROWS, 0.0)));
    let norm = make.norm(false, COLUMNS, COLUMNS);
    let residual = make.tokens(count, ROWS);
    let mut values = make.values(count * COLUMNS, 0.1, 1.5);
    values[..COLUMNS].fill(0.0);
    let upload =
        |values: &[f32]| HiddenStates::new(make.ops.upload_as(values, &[count, COLUMNS], make.ops.activation_dtype()));
    let uses = [
        Fused { residual: Some(&residual), scale: 0.5, ..Fused::default() },
        Fused { norm: Some(&norm), activation: Some(Activation::Silu), gated: true, ..Fused::default() },
    ];
    let run = |fused: Fused<'_>| {
        let x = upload(&values);
        if !by_hand {
            return read(&make.ops.linear(&x, &linear, fused));
        }
        let x = fused.norm.map_or(x.clone(), |norm| make.ops.norm(&x, norm, AroundNorm::default()));
        let x: Vec<f32> = read(&x).chunks(COLUMNS).flat_map(rounded).collect();
        read(&make.ops.linear(&upload(&x), &linear, Fused { norm: None, ..fused }))
    };
    uses.into_iter().flat_map(run).collect()
}

#[test]
fn many_tokens_are_rounded_only_where_the_form_says_so() {
    let ops = tuned(Dtype::Bf16);
    let can_round = ops.quantize_activations();
    for count in [3, 16, 17, 131] {
        let actual = outputs(&Maker::new(ops.clone(), Dtype::Bf16), count, false);
        let error = |by_hand| {
            let expected = outputs(&Maker::new(portable(Dtype::F32), Dtype::Bf16), count, by_hand);
            let squares: f32 = actual.iter().zip(&expected).map(|(got, wanted)| (got - wanted).powi(2)).sum();
            (squares / expected.iter().map(|value| value * value).sum::<f32>()).sqrt()
        };
        let is_rounded = can_round && count > 16;
        let [right, other] = [is_rounded, !is_rounded].map(error);
        assert!(right < 0.008 && other > 2.0 * right, "{count} tokens: {right}, and {other} the other way");
    }
}
