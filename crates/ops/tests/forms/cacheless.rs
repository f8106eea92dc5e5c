//! Attention with no KV cache, against the portable form.

use tailrace_mlx::Dtype;
use tailrace_ops::{BatchSequence, CachelessAttention};

use crate::harness::{Comparison, DTYPES, compare, no_cache, text_position};

/// One token, half a panel, a panel and one more, and more queries than a task or a block takes.
const LENGTHS: [usize; 5] = [1, 8, 17, 270, 3];

fn check(comparison: &mut Comparison, dim: usize, reach: Option<usize>) {
    comparison.case(format!("heads of {dim}, reach {reach:?}"), |make| {
        let inputs = [(); 3].map(|()| make.tokens(LENGTHS.iter().sum(), 2 * dim));
        let relative_bias = reach.map(|reach| make.array(&[2, 2 * reach + 1], 0.0, 3.0, Dtype::F32));
        let spec = CachelessAttention { heads: 2, scale: 0.4, relative_bias };
        let ops = &make.ops;
        vec![make.step(&mut no_cache(ops), &BatchSequence::fresh(&LENGTHS), text_position, |batch| {
            ops.attend_cacheless(inputs.each_ref(), &spec, batch)
        })]
    });
}

#[test]
fn ragged_sequences_with_and_without_a_relative_bias() {
    compare(&DTYPES, |comparison| {
        for (dim, reach) in [(32, None), (64, Some(20)), (8, Some(0))] {
            check(comparison, dim, reach);
        }
        comparison.falling_back(|comparison| check(comparison, 12, Some(20)));
    });
}

#[test]
fn runs_of_rows_are_summed_or_give_their_largest() {
    for ops in crate::harness::both_forms() {
        let values = [9.0, 1.0, -2.0, 9.0, 3.0, -8.0, 9.0, -5.0, 6.0, 9.0, 7.0, -4.0];
        let [_, x] = tailrace_ops::HiddenStates::new(ops.upload::<f32>(&values, &[4, 3])).split([1, 2]);
        assert_eq!(ops.pool(&x, &[3, 1], Some(&[1.0, 0.5, 2.0, -1.0])), [-7.5, 6.0, -7.0, 4.0]);
        assert_eq!(ops.pool(&x, &[2, 2], None), [3.0, -2.0, 7.0, 6.0]);
    }
}
