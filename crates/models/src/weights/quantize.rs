//! Affine quantisation on the host, by the rule that `mlx_lm.convert` uses.

/// Packs `floats` into `words`, and returns each group's scale and bias. `bits` is 4 or 8.
pub fn quantize(floats: &[f32], bits: usize, group: usize, words: &mut [u8]) -> (Vec<f32>, Vec<f32>) {
    let levels = ((1 << bits) - 1) as f32;
    let groups = floats.chunks_exact(group).zip(words.chunks_exact_mut(group * bits / 8));
    let pack = |(values, bytes): (&[f32], &mut [u8])| {
        let (scale, bias) = scale_and_bias(values, levels);
        // Adding 2^23 leaves the nearest whole number in the low bits, and vectorises where a conversion does not.
        let level = |value: f32| (((value - bias) / scale).clamp(0.0, levels) + 8_388_608.0).to_bits() as u8;
        if bits == 8 {
            bytes.iter_mut().zip(values).for_each(|(byte, &value)| *byte = level(value));
        } else {
            let pairs = values.as_chunks::<2>().0;
            bytes.iter_mut().zip(pairs).for_each(|(byte, pair)| *byte = level(pair[0]) | level(pair[1]) << 4);
        }
        (scale, bias)
    };
    groups.map(pack).unzip()
}

/// The value of largest magnitude is the bias, and the scale is nudged so that zero is a level too.
fn scale_and_bias(values: &[f32], levels: f32) -> (f32, f32) {
    let mut lows = [f32::INFINITY; 8];
    let mut highs = [f32::NEG_INFINITY; 8];
    for lanes in values.as_chunks::<8>().0 {
        lows = std::array::from_fn(|lane| if lanes[lane] < lows[lane] { lanes[lane] } else { lows[lane] });
        highs = std::array::from_fn(|lane| if lanes[lane] > highs[lane] { lanes[lane] } else { highs[lane] });
    }
    let low = lows.into_iter().fold(f32::INFINITY, f32::min);
    let high = highs.into_iter().fold(f32::MIN, f32::max);
    let step = ((high - low) / levels).max(1e-7);
    let (edge, step) = if low.abs() > high.abs() { (low, step) } else { (high, -step) };
    let steps_to_edge = (edge / step).round_ties_even();
    if steps_to_edge == 0.0 { (step, 0.0) } else { (edge / steps_to_edge, edge) }
}

#[cfg(test)]
mod tests {
    use tailrace_mlx::Array;

    use super::*;
    use crate::weights::formats::codes::{Codes, unpack};

    fn sample() -> Vec<f32> {
        let mut values: Vec<f32> = (0..512).map(|at| (at as f32 * 1.7).sin() + (at / 64) as f32 * 0.3 - 1.0).collect();
        values[..64].fill(0.0);
        values
    }

    #[test]
    fn quantising_matches_mlx() {
        for bits in [4, 8] {
            let expected = Array::from_slice(&sample(), &[4, 128]).quantize(bits, 64);
            let mut words = vec![0u32; 512 * bits / 32];
            let (scales, biases) = quantize(&sample(), bits, 64, bytemuck::cast_slice_mut(&mut words));
            assert_eq!(words, expected.words.to_vec::<u32>());
            assert_eq!((scales, biases), (expected.scales.to_vec(), expected.biases.to_vec()));
        }
    }

    #[test]
    fn dequantising_matches_mlx() {
        for bits in [2, 3, 4, 5, 6, 8] {
            let quantized = Array::from_slice(&sample(), &[4, 128]).quantize(bits, 32);
            let words = quantized.words.to_vec::<u32>();
            let scales = quantized.scales.to_vec();
            let biases = quantized.biases.to_vec();
            let values = Codes { codes: unpack(bytemuck::cast_slice(&words), bits), scales, biases }.floats();
            assert!(values.iter().zip(quantized.dequantize().to_vec::<f32>()).all(|(a, b)| (a - b).abs() < 1e-6));
        }
    }
}
