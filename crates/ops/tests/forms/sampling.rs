use tailrace_mlx::Dtype;
use tailrace_ops::{HiddenStates, LogitAdjustment, NO_TOKEN, Ops, SamplingParams, gumbel};

use crate::harness::{Maker, both_forms, compare, portable, read};

pub const GREEDY: SamplingParams<'_> = SamplingParams {
    adjustments: Vec::new(),
    allowed: None,
    temperature: 0.0,
    top_k: 0,
    top_p: 1.0,
    min_p: 0.0,
    key: 0,
};

pub fn sample(ops: &Ops, logits: &HiddenStates, row_params: &[SamplingParams<'_>]) -> Vec<u32> {
    ops.download(vec![ops.sample(logits, row_params)]).wait().remove(0)
}

/// The definition, followed step by step over a sorted list.
pub fn reference(logits: &[f32], params: &SamplingParams<'_>) -> u32 {
    let mut logits = logits.to_vec();
    for &LogitAdjustment { token, repetition, add } in &params.adjustments {
        let logit = &mut logits[token as usize];
        *logit = add + if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
    }
    let allowed = |token: &usize| {
        params.allowed.is_none_or(|words| words.get(token / 32).is_some_and(|word| word >> (token % 32) & 1 == 1))
    };
    let mut ranked: Vec<usize> = (0..logits.len()).filter(allowed).collect();
    ranked.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
    if params.temperature == 0.0 {
        return ranked[0] as u32;
    }
    ranked.truncate(if params.top_k == 0 { usize::MAX } else { params.top_k });
    let z = |token: usize| f64::from((logits[token] - logits[ranked[0]]) / params.temperature);
    let total = ranked.iter().map(|&token| z(token).exp()).sum::<f64>();
    let mut above = 0.0;
    let kept = ranked.iter().take_while(|&&token| {
        let inside = above == 0.0 || (above < f64::from(params.top_p) * total && z(token).exp() >= params.min_p.into());
        above += z(token).exp();
        inside
    });
    let noisy = |token: usize| z(token) + f64::from(gumbel(params.key, token as u32));
    *kept.max_by(|&&a, &&b| noisy(a).total_cmp(&noisy(b))).unwrap() as u32
}

#[test]
fn sampling_follows_the_definition() {
    for (ops, vocabulary) in both_forms().into_iter().flat_map(|ops| [(ops.clone(), 321), (ops, 20_011)]) {
        let make = Maker::new(ops, Dtype::F32);
        let mask: Vec<u32> = (0..vocabulary / 40).map(|_| make.bits()).collect();
        let adjustment = |at: u32| LogitAdjustment { token: at * 3, repetition: 1.3, add: at as f32 / 30.0 - 1.0 };
        let warm = SamplingParams { temperature: 0.8, ..GREEDY };
        let kinds = [
            GREEDY,
            SamplingParams { allowed: Some(&mask), ..GREEDY },
            SamplingParams { adjustments: (0..100).map(adjustment).collect(), ..warm.clone() },
            SamplingParams { top_k: 1, ..warm.clone() },
            SamplingParams { top_k: 20, ..warm.clone() },
            SamplingParams { top_p: 0.5, ..warm.clone() },
            SamplingParams { top_p: 0.0, ..warm.clone() },
            SamplingParams { min_p: 0.4, ..warm.clone() },
            SamplingParams { top_k: 40, top_p: 0.6, min_p: 0.05, allowed: Some(&mask), ..warm.clone() },
            SamplingParams { top_k: 1_000_000, temperature: 2.0, ..warm.clone() },
            warm,
        ];
        let row_params: Vec<_> =
            kinds.iter().cycle().take(44).map(|kind| SamplingParams { key: make.bits(), ..kind.clone() }).collect();
        let logits = make.logits(row_params.len(), vocabulary, 6.0);
        let before = read(&logits);
        let expected: Vec<_> =
            before.chunks(vocabulary).zip(&row_params).map(|(row, params)| reference(row, params)).collect();
        assert_eq!(sample(&make.ops, &logits, &row_params), expected, "{:?}", make.ops.form());
        assert_eq!(read(&logits), before);
        // The portable form runs a stage on all rows if any needs it, so each kind also goes alone.
        for (row, params) in row_params.iter().enumerate().take(2 * kinds.len()) {
            let logits = make.ops.select_rows(&logits, &[row, row]);
            let sampled = sample(&make.ops, &logits, &[params.clone(), row_params[kinds.len() - 1].clone()]);
            assert_eq!(sampled, [expected[row], reference(&read(&logits)[..vocabulary], &row_params[kinds.len() - 1])]);
        }
    }
}

#[test]
fn top_p_ends_between_the_right_tokens_however_close_they_are_and_sorts_nothing() {
    let make = Maker::new(portable(Dtype::F32), Dtype::F32);
    // In the first row, all share one bin of the portable form's first histogram.
    for spacing in [1e-6, 1e-3, 0.3] {
        let row: Vec<f32> = (0..12).map(|token| (token * 5 % 12) as f32 * spacing).chain([f32::NEG_INFINITY]).collect();
        let params = |at| SamplingParams { temperature: 1.0, top_p: at as f32 / 97.0, key: make.bits(), ..GREEDY };
        let row_params: Vec<_> = (0..97).map(params).collect();
        let logits = HiddenStates::new(make.ops.upload(&row.repeat(97), &[97, row.len()]));
        let expected: Vec<_> = row_params.iter().map(|params| reference(&row, params)).collect();
        assert_eq!(sample(&make.ops, &logits, &row_params), expected, "{spacing}");
        let nodes = tailrace_mlx::pending_nodes([&make.ops.sample(&logits, &row_params)]);
        assert!(nodes.iter().all(|node| !node.name.contains("Sort") && !node.name.contains("Partition")));
    }
}

/// Logits in 16 bits often tie.
#[test]
fn top_p_is_a_share_of_all_that_ties_with_the_last_of_top_k() {
    let make = Maker::new(portable(Dtype::F32), Dtype::F32);
    let mut row = vec![0.0; 640];
    // Half of the whole row needs the zeros too, but half of the best two alone would not.
    row[77] = 1.0;
    let logits = HiddenStates::new(make.ops.upload(&row.repeat(8), &[8, 640]));
    let params = |key| SamplingParams { temperature: 1.0, top_k: 2, top_p: 0.5, key, ..GREEDY };
    let unbounded = |key| reference(&row, &SamplingParams { top_k: 0, top_p: 1.0, ..params(key) });
    let sampled = sample(&make.ops, &logits, &(0..8).map(params).collect::<Vec<_>>());
    assert_eq!(sampled, (0..8).map(unbounded).collect::<Vec<_>>());
}

#[test]
fn the_noise_samples_each_token_with_its_probability() {
    let probabilities = [0.5f32, 0.25, 0.125, 0.1, 0.025];
    let samples = 100_000;
    let make = Maker::new(portable(Dtype::F32), Dtype::F32);
    let mut counts = [0.0; 5];
    for _ in 0..samples {
        let params = SamplingParams { temperature: 1.0, key: make.bits(), ..GREEDY };
        counts[reference(&probabilities.map(f32::ln), &params) as usize] += 1.0 / samples as f32;
    }
    assert!(counts.iter().zip(probabilities).all(|(share, wanted)| (share - wanted).abs() < 0.006), "{counts:?}");
}

#[test]
fn broken_rows_sample_no_token_and_leave_the_others_alone() {
    let rows = [[0.0, f32::NAN, 1.0], [0.0, 2.0, 2.0], [f32::INFINITY, 0.0, 0.0], [0.0, 1.0, 2.0]];
    for ops in both_forms() {
        let logits = HiddenStates::new(ops.upload(rows.as_flattened(), &[4, 3]));
        let row_params = [
            GREEDY,
            GREEDY,
            SamplingParams { temperature: 1.0, top_p: 0.9, ..GREEDY },
            SamplingParams { allowed: Some(&[0]), ..GREEDY },
        ];
        assert_eq!(sample(&ops, &logits, &row_params), [NO_TOKEN, 1, NO_TOKEN, NO_TOKEN], "{:?}", ops.form());
    }
}

#[test]
fn logprobs() {
    compare(&[Dtype::F32], |comparison| {
        for (vocabulary, top) in [(321, 0), (321, 5), (20_011, 20)] {
            comparison.case(format!("{top} of {vocabulary}"), |make| {
                let logprobs =
                    make.ops.logprobs(&make.logits(3, vocabulary, 6.0), &make.ops.upload(&[0u32, 320, 17], &[3]), top);
                HiddenStates::new(logprobs)
                    .split([1, top, top])
                    .iter()
                    .filter(|part| part.width() > 0)
                    .map(read)
                    .collect()
            });
        }
    });
}

#[test]
fn the_portable_graph_does_not_grow_with_the_rows() {
    let make = Maker::new(portable(Dtype::F32), Dtype::F32);
    let nodes = |rows: u32| {
        let params = |row: u32| SamplingParams {
            adjustments: (0..=row).map(|token| LogitAdjustment { token, repetition: 1.2, add: 0.5 }).collect(),
            allowed: Some(&[u32::MAX, 0xFF]),
            temperature: 0.5 + row as f32,
            top_k: 20 + row as usize,
            top_p: 0.9,
            key: row,
            ..GREEDY
        };
        let sampled = make.ops.sample(&make.logits(rows as usize, 64, 3.0), &(0..rows).map(params).collect::<Vec<_>>());
        tailrace_mlx::pending_nodes([&sampled]).len()
    };
    assert!(2 * nodes(16) <= 3 * nodes(1), "{} nodes for 16 rows, and {} for one", nodes(16), nodes(1));
}
