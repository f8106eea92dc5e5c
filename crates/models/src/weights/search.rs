//! Four-bit quantisation that searches for each group's scale and bias.
//!
//! Rounding between a group's extremes spends its 16 levels badly. Each candidate here stretches that grid a little,
//! takes the codes that result, and refits the scale and the bias to them by weighted least squares.

use std::array::from_fn;

use half::{bf16, f16};
use tailrace_mlx::Dtype;

const LEVELS: f32 = 15.0;
/// How many steps the candidates put between a group's extremes.
const STEPS: [f32; 7] = [14.5, 14.8, 15.0, 15.2, 15.5, 15.8, 16.2];
const LANES: usize = 8;
const LARGEST_GROUP: usize = 64;

/// Packs `floats` into `words`, and returns each group's scale and bias, which are exact in `dtype`.
pub fn quantize_by_search(floats: &[f32], group: usize, dtype: Dtype, words: &mut [u8]) -> (Vec<f32>, Vec<f32>) {
    let stored = |value: f32| match dtype {
        Dtype::Bf16 => bf16::from_f32(value).to_f32(),
        Dtype::F16 => f16::from_f32(value).to_f32(),
        _ => value,
    };
    let pack = |(values, bytes): (&[f32], &mut [u8])| {
        let [scale, bias] = best_fit(values.as_chunks().0).map(stored);
        let inverse = if scale > 0.0 { scale.recip() } else { 0.0 };
        for (byte, pair) in bytes.iter_mut().zip(values.as_chunks::<2>().0) {
            let [low, high] = pair.map(|value| (code((value - bias) * inverse) + SHIFT).to_bits() as u8);
            *byte = low | high << 4;
        }
        (scale, bias)
    };
    floats.chunks_exact(group).zip(words.chunks_exact_mut(group / 2)).map(pack).unzip()
}

/// Adding 2^23 rounds to a whole number, and vectorises where `round` does not.
const SHIFT: f32 = 8_388_608.0;

fn code(steps: f32) -> f32 {
    (steps.clamp(0.0, LEVELS) + SHIFT) - SHIFT
}

fn best_fit(values: &[[f32; LANES]]) -> [f32; 2] {
    let all = values.as_flattened();
    let low = all.iter().copied().fold(f32::INFINITY, |low, value| if value < low { value } else { low });
    let high = all.iter().copied().fold(f32::NEG_INFINITY, |high, value| if value > high { value } else { high });
    let mut best = [(high - low) / LEVELS, low];
    if high - low < f32::MIN_POSITIVE * STEPS[STEPS.len() - 1] {
        return best;
    }
    // Large weights matter most to a model, so their errors count for more.
    let typical = (all.iter().map(|value| value * value).sum::<f32>() / all.len() as f32).sqrt();
    let mut weights = [[0.0; LANES]; LARGEST_GROUP / LANES];
    for (weights, values) in weights.iter_mut().zip(values) {
        *weights = values.map(|value| typical + value.abs());
    }
    let total: f32 = weights.as_flattened().iter().sum();
    let mean = weights.as_flattened().iter().zip(all).map(|(weight, value)| weight * value).sum::<f32>() / total;
    let middle = (low + high) / 2.0;
    let mut most_explained = 0.0;
    for steps in STEPS {
        let inverse = steps / (high - low);
        let mut sums = [[0.0; LANES]; 3];
        for (weights, values) in weights.iter().zip(values) {
            let codes = values.map(|value| code((value - middle) * inverse + LEVELS / 2.0));
            let weighted: [f32; LANES] = from_fn(|lane| weights[lane] * codes[lane]);
            sums[0] = from_fn(|lane| sums[0][lane] + weighted[lane]);
            sums[1] = from_fn(|lane| sums[1][lane] + weighted[lane] * codes[lane]);
            sums[2] = from_fn(|lane| sums[2][lane] + weighted[lane] * (values[lane] - mean));
        }
        let [code_sum, code_squares, covariance] = sums.map(|lanes| lanes.iter().sum::<f32>());
        let scale = covariance / (code_squares - code_sum * code_sum / total);
        // The error that is left is the values' variance less this.
        let explained = scale * covariance;
        if explained > most_explained {
            most_explained = explained;
            best = [scale, mean - scale * code_sum / total];
        }
    }
    best
}
