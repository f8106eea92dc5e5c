//! Elementary functions on vectors, and the small loops over slices that several kernels share.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use super::{IntLanes, LANES, Lanes, Vector};

/// Evaluates a polynomial whose coefficients run from the highest power down.
#[inline(always)]
fn polynomial<V: Lanes, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut value = V::splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = value.mul_add(x, V::splat(coefficient));
    }
    value
}

/// e^x for x <= 0, to a relative error of a few millionths. Below -88 it is exactly zero, and NaN stays NaN.
#[inline(always)]
pub fn exp_negative<V: Lanes>(x: V) -> V {
    let power = V::splat(-127.0).max(x * V::splat(LOG2_E));
    let whole = power.round();
    // The Taylor series of 2^f, for f within a half of zero.
    let series = [1.540_353e-4, 1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];
    let scale: V = bytemuck::cast(whole.add_i32(V::Int::splat(127)).shift_left_i32::<23>());
    polynomial(power - V::from_i32(whole), series) * scale
}

#[inline(always)]
pub fn sigmoid<V: Vector>(x: V) -> V {
    let one = V::splat(1.0);
    let small = exp_negative(V::zero() - x.abs());
    x.if_below(V::zero(), small, one) / (one + small)
}

#[inline(always)]
pub fn silu<V: Vector>(x: V) -> V {
    x * sigmoid(x)
}

#[inline(always)]
pub fn gelu_tanh<V: Vector>(x: V) -> V {
    let slope = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    x * sigmoid(x * (x * x).mul_add(V::splat(slope * 0.044_715), V::splat(slope)))
}

/// Uses Abramowitz and Stegun's formula 7.1.28 for the error function, which is good to 3e-7 and needs no exponential.
#[inline(always)]
pub fn gelu<V: Vector>(x: V) -> V {
    let one = V::splat(1.0);
    let series = [4.306_38e-5, 2.765_672e-4, 1.520_143e-4, 9.270_527e-3, 4.228_201e-2, 7.052_308e-2, 1.0];
    let mut power = polynomial(x.abs() * V::splat(FRAC_1_SQRT_2), series);
    for _ in 0..4 {
        power = power * power;
    }
    let tail = V::splat(0.5) / power;
    x * x.if_below(V::zero(), tail, one - tail)
}

#[inline(always)]
pub fn dot<V: Vector>(a: &[f32], b: &[f32]) -> f32 {
    let (a_blocks, a_rest) = a.as_chunks::<32>();
    let (b_blocks, b_rest) = b[..a.len()].as_chunks::<32>();
    let mut sums = [V::zero(); 4];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for (index, sum) in sums.iter_mut().enumerate() {
            *sum = V::read(&a[index * LANES..]).mul_add(V::read(&b[index * LANES..]), *sum);
        }
    }
    for (a, b) in a_rest.chunks(LANES).zip(b_rest.chunks(LANES)) {
        sums[0] = V::read_some(a, 0.0).mul_add(V::read_some(b, 0.0), sums[0]);
    }
    ((sums[0] + sums[1]) + (sums[2] + sums[3])).sum()
}

#[inline(always)]
pub fn sum<V: Vector>(values: &[f32]) -> f32 {
    let mut total = V::zero();
    for chunk in values.chunks(LANES) {
        total = total + V::read_some(chunk, 0.0);
    }
    total.sum()
}

/// The largest value that is not NaN.
#[inline(always)]
pub fn largest<V: Vector>(values: &[f32]) -> f32 {
    let mut best = V::splat(f32::NEG_INFINITY);
    for chunk in values.chunks(LANES) {
        best = V::read_some(chunk, f32::NEG_INFINITY).max(best);
    }
    best.largest()
}

/// Replaces each value by `e^(value - peak)`, and returns their sum. None may be above `peak`.
#[inline(always)]
pub fn exp_below<V: Vector>(values: &mut [f32], peak: f32) -> f32 {
    let mut total = V::zero();
    for chunk in values.chunks_mut(LANES) {
        let weights = exp_negative(V::read_some(chunk, f32::NEG_INFINITY) - V::splat(peak));
        weights.write_some(chunk);
        total = total + weights;
    }
    total.sum()
}

/// `sums += factor * values`.
#[inline(always)]
pub fn add_scaled(sums: &mut [f32], factor: f32, values: &[f32]) {
    for (sum, value) in sums.iter_mut().zip(values) {
        *sum += factor * value;
    }
}

#[inline(always)]
pub fn scale(values: &mut [f32], factor: f32) {
    for value in values {
        *value *= factor;
    }
}

#[inline(always)]
pub fn multiply(values: &mut [f32], factors: &[f32]) {
    for (value, factor) in values.iter_mut().zip(factors) {
        *value *= factor;
    }
}
