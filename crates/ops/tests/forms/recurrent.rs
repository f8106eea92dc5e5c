use tailrace_mlx::Dtype;
use tailrace_ops::{Conv, GatedDelta, LayerCache, Ssm};

use crate::harness::{Comparison, DTYPES, Maker, compare, text_position, token_count};

const BATCHES: [&[(usize, usize)]; 3] = [&[(5, 1)], &[(5, 1), (9, 1)], &[(0, 2), (5, 1), (9, 140)]];

fn states(make: &Maker, sequences: usize, channels: usize, [heads, rows, columns]: [usize; 3]) -> Vec<LayerCache> {
    let state = |_| LayerCache::Recurrent {
        conv: make.array(&[1, 1, 3, channels], 0.0, 1.0, make.ops.activation_dtype()),
        matrices: make.array(&[1, heads, rows, columns], 0.0, 0.5, Dtype::F32),
    };
    (0..sequences).map(state).collect()
}

fn with_caches(output: Vec<f32>, states: &[LayerCache]) -> Vec<Vec<f32>> {
    let arrays = states.iter().map(LayerCache::arrays).flat_map(|(conv, matrices)| [conv, matrices.unwrap()]);
    std::iter::once(output).chain(arrays.map(|array| array.to_vec())).collect()
}

#[test]
fn convolution() {
    compare(&DTYPES, |comparison| {
        for (batch, biased) in BATCHES.into_iter().flat_map(|batch| [(batch, false), (batch, true)]) {
            comparison.case(format!("{batch:?}, bias {biased}"), |make| {
                let weight = make.array(&[4, 76], 0.0, 1.0, make.ops.vector_dtype());
                let conv = Conv::new(weight, biased.then(|| make.vector(76, 0.0)));
                let x = make.tokens(token_count(batch), 76);
                let mut states = states(make, batch.len(), 76, [1, 1, 1]);
                let output = make.step(&mut states, batch, text_position, |batch| make.ops.conv(&x, &conv, batch, 0));
                with_caches(output, &states)
            });
        }
    });
}

fn check_ssm(comparison: &mut Comparison, [heads, head_dim, state_dim, groups]: [usize; 4], dt_limit: (f32, f32)) {
    for batch in BATCHES {
        comparison.case(format!("{heads}x{head_dim}x{state_dim} over {batch:?}"), |make| {
            let [rate, dt_bias, skip] = [-1.0, -1.5, 1.0].map(|center| make.array(&[heads], center, 0.9, Dtype::F32));
            let ssm = Ssm { heads, head_dim, state_dim, groups, dt_limit, rate, dt_bias, skip };
            let [xbc, dt] =
                [heads * head_dim + 2 * groups * state_dim, heads].map(|width| make.tokens(token_count(batch), width));
            let mut states = states(make, batch.len(), 8, [heads, head_dim, state_dim]);
            let output = make.step(&mut states, batch, text_position, |batch| make.ops.ssm(&xbc, &dt, &ssm, batch, 0));
            with_caches(output, &states)
        });
    }
}

#[test]
fn state_space_scan() {
    compare(&DTYPES, |comparison| {
        check_ssm(comparison, [4, 12, 20, 2], (0.1, 0.5));
        check_ssm(comparison, [2, 64, 128, 1], (0.0, f32::INFINITY));
    });
}

#[test]
fn gated_delta_rule() {
    compare(&DTYPES, |comparison| {
        for (batch, [key_heads, value_heads, key_dim, value_dim]) in
            BATCHES.into_iter().flat_map(|batch| [(batch, [2, 4, 32, 12]), (batch, [1, 2, 128, 128])])
        {
            comparison.case(format!("{value_heads}x{value_dim}x{key_dim} over {batch:?}"), |make| {
                let [rate, dt_bias] = [-1.0, -1.5].map(|center| make.array(&[value_heads], center, 0.9, Dtype::F32));
                let delta = GatedDelta {
                    key_heads,
                    value_heads,
                    key_dim,
                    value_dim,
                    rate,
                    dt_bias,
                    shaped: Default::default(),
                };
                let widths = [2 * key_heads * key_dim + value_heads * value_dim, 2 * value_heads];
                let [qkv, dt_beta] = widths.map(|width| make.tokens(token_count(batch), width));
                let mut states = states(make, batch.len(), 8, [value_heads, value_dim, key_dim]);
                let output = make.step(&mut states, batch, text_position, |batch| {
                    make.ops.gated_delta(&qkv, &dt_beta, &delta, batch, 0)
                });
                with_caches(output, &states)
            });
        }
    });
}
