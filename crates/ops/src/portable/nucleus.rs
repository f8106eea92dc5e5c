//! Top-p over a whole vocabulary, by a radix select in place of a sort.
//!
//! A token's key is its gap in fixed point. One histogram of probability finds the high half of the key at which the
//! running sum reaches top-p, and a second finds the low half.

use tailrace_mlx::{Array, Dtype, fused};

use super::arrays::index;

const BITS: u32 = 14;
const BINS: u32 = 1 << BITS;
/// The noise spans less than 20, so a token this far behind is never sampled.
const LAST_GAP: f32 = 32.0;
/// A step is the last bit of a gap of one, so only probabilities that f32 can barely tell apart share a key.
const STEPS_PER_GAP: f32 = (1 << (2 * BITS)) as f32 / LAST_GAP;
/// Probabilities become whole parts of this, because a GPU adds in any order and floats would round differently.
const PARTS: f32 = 4e9;

/// `[rows, 1]`: the widest of each row's `gaps` that its `top_p` keeps. A probability is proportional to `exp(-gap)`.
/// `tokens` counts the columns.
pub fn widest_gap(gaps: &Array, top_p: &Array, tokens: &Array) -> Array {
    let rows = gaps.dim(0);
    // A NaN fails the comparison, so every key is in range.
    let keys = fused([gaps], |[gaps]| {
        let last = gaps.constant(LAST_GAP);
        (gaps.less(&last).select(gaps, &last) * gaps.constant(STEPS_PER_GAP)).cast(Dtype::U32)
    });
    let parts = fused([&gaps.negative().softmax(-1)], |[share]| {
        (share * share.constant(PARTS) + share.constant(0.5)).cast(Dtype::U32)
    });
    let empty = Array::zeros(&[rows, 2 * BINS as usize], Dtype::U32);

    // How many keys from `first_key` on come before the bin in which the sum reaches top-p.
    let keys_passed = |first_key: &Array, shift: u32| {
        // Earlier keys count in the first bin. Later ones are spread over as many more, or a GPU's threads would all
        // wait to add to the last.
        let bins = fused([&keys, first_key, &index(shift), tokens], |[keys, first_key, shift, tokens]| {
            let bin = (keys.maximum(first_key) - first_key).shift_right(shift);
            bin.less(&index(BINS)).select(&bin, &(tokens.and(&index(BINS - 1)) + index(BINS)))
        });
        let sums = empty.add_along(&bins, &parts, -1).cum_sum(-1);
        let total = sums.slice(-1, sums.dim(1) - 1..sums.dim(1));
        let passed = fused([&sums, &total, top_p, &index(1 << shift)], |[sums, total, top_p, width]| {
            sums.cast(Dtype::F32).less(&(total.cast(Dtype::F32) * top_p)).select(width, &index(0))
        });
        passed.sum(-1)
    };
    let high = keys_passed(&index(0), BITS);
    let last_key = &high + keys_passed(&high, 0);
    fused([&keys, &last_key, gaps], |[keys, last, gaps]| keys.less_equal(last).select(gaps, &gaps.constant(0.0)))
        .max(-1)
}
