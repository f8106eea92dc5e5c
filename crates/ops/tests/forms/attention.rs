use std::rc::Rc;

use tailrace_mlx::Dtype;
use tailrace_ops::{Attention, BatchSequence, HiddenStates, KvFormat, Projections, QueryScaling, Rope};
use tailrace_types::BLOCK_SIZE;

use crate::{
    harness::{Comparison, DTYPES, Maker, compare, portable, text_position, token_count, tuned},
    pool::{Layout, Pool, tables},
};

/// As `(kv_len, new)`: decode alone, a batch of decodes, a first chunk, and chunks mixed with decodes.
const BATCHES: [&[(usize, usize)]; 4] =
    [&[(37, 1)], &[(0, 1), (300, 1), (64, 1)], &[(0, 70)], &[(129, 1), (50, 65), (3, 2)]];

pub fn rope(make: &Maker, pairs: usize, first: usize, interleaved: bool, scale: f32) -> Rc<Rope> {
    let frequencies: Vec<f32> = (0..pairs).map(|pair| 1000f32.powf(-(pair as f32) / pairs as f32)).collect();
    let axes: Vec<u32> = (0..pairs as u32).map(|pair| pair % 3).collect();
    Rc::new(make.ops.rope(&frequencies, &axes, first, interleaved, scale))
}

pub fn plain(make: &Maker, heads: usize, kv_heads: usize, dim: usize) -> Attention {
    Attention {
        heads,
        kv_heads,
        key_dim: dim,
        value_dim: dim,
        latent: false,
        scale: 1.5 / (dim as f32).sqrt(),
        causal: true,
        window: None,
        chunked: false,
        images: tailrace_ops::ImageMask::Causal,
        sinks: None,
        is_written: false,
        clip: None,
        query_norm: None,
        key_norm: None,
        norm_after_rope: false,
        rope: Some(rope(make, dim / 2, 0, false, 1.0)),
        query_scaling: None,
    }
}

pub fn with_head_norms(make: &Maker, spec: Attention) -> Attention {
    let norm = || Some(make.norm(false, spec.key_dim, spec.key_dim));
    Attention { query_norm: norm(), key_norm: norm(), ..spec }
}

fn check(
    comparison: &mut Comparison,
    name: &str,
    lengths: &[(usize, usize)],
    odd: bool,
    spec: impl Fn(&Maker) -> Attention,
) {
    check_in(comparison, name, lengths, (Layout::Scattered, KvFormat::Float), odd, spec);
}

/// With `odd`, the output is gated and the three axes of each position differ.
fn check_in(
    comparison: &mut Comparison,
    name: &str,
    lengths: &[(usize, usize)],
    (layout, format): (Layout, KvFormat),
    odd: bool,
    spec: impl Fn(&Maker) -> Attention,
) {
    comparison.case(format!("{name} over {lengths:?}, {layout:?}, {format:?}"), |make| {
        let spec = spec(make);
        let count = token_count(lengths);
        let (mut pool, sequences) = Pool::with_history(make, &spec, format, lengths, layout);
        let [queries, keys] = [spec.heads, spec.kv_heads].map(|heads| make.tokens(count, heads * spec.key_dim));
        let [gate, values] = [spec.heads, spec.kv_heads].map(|heads| make.tokens(count, heads * spec.value_dim));
        let values = (!spec.latent).then_some(&values);
        let gate = odd.then_some(&gate);
        let inputs = Projections { queries: &queries, keys: &keys, values, gate };
        let position =
            |index| if odd { [index as i32, index as i32 / 7, index as i32 % 7] } else { text_position(index) };
        let mut outputs =
            vec![make.step(&mut pool.cache, &sequences, position, |batch| make.ops.attend(inputs, &spec, batch, 0))];
        for sequence in &sequences {
            outputs.extend(pool.read(&sequence.tables.full, pool.first_visible(sequence)..sequence.end()));
        }
        outputs
    });
}

#[test]
fn attention_of_every_kind() {
    compare(&DTYPES, |comparison| {
        for batch in BATCHES {
            check(comparison, "grouped", batch, false, |make| plain(make, 6, 2, 64));
            check(comparison, "normed", batch, false, |make| with_head_norms(make, plain(make, 2, 1, 128)));
            check(comparison, "windowed", batch, false, |make| Attention { window: Some(20), ..plain(make, 2, 2, 64) });
            check(comparison, "windowed both ways", batch, false, |make| Attention {
                causal: false,
                window: Some(20),
                ..plain(make, 2, 1, 64)
            });
            comparison
                .falling_back(|comparison| check(comparison, "odd heads", batch, false, |make| plain(make, 2, 1, 20)));
            check(comparison, "no positions", batch, false, |make| Attention { rope: None, ..plain(make, 3, 1, 24) });
            check(comparison, "gated, partly rotated", batch, true, |make| Attention {
                rope: Some(rope(make, 8, 0, false, 1.2)),
                norm_after_rope: true,
                ..with_head_norms(make, plain(make, 2, 1, 64))
            });
            check(comparison, "rotated in the middle, normed by head", batch, true, |make| Attention {
                rope: Some(rope(make, 16, 8, false, 1.2)),
                query_norm: Some(make.norm(false, 64, 192)),
                query_scaling: Some(QueryScaling { beta: 0.3, period: 32, offset: 0 }),
                ..plain(make, 3, 1, 64)
            });
            check(comparison, "clipped, a norm for each head", batch, false, |make| Attention {
                clip: Some(1.0),
                query_norm: Some(make.norm(true, 16, 64)),
                key_norm: Some(make.norm(true, 16, 32)),
                ..plain(make, 4, 2, 16)
            });
            check(comparison, "latent", batch, false, |make| Attention {
                latent: true,
                value_dim: 32,
                key_norm: Some(make.norm(false, 32, 32)),
                rope: Some(rope(make, 8, 32, true, 1.1)),
                query_scaling: Some(QueryScaling { beta: 0.3, period: 32, offset: 0 }),
                ..plain(make, 3, 1, 48)
            });
        }
        for dim in [16, 64, 72] {
            check(comparison, "tower", &[(0, 100)], true, |make| Attention { causal: false, ..plain(make, 2, 2, dim) });
        }
    });
}

fn latent(make: &Maker) -> Attention {
    Attention { latent: true, value_dim: 64, rope: Some(rope(make, 16, 64, true, 1.0)), ..plain(make, 3, 1, 96) }
}

/// Decodes, drafts and a prefill that share nested prefixes, with one sequence too short to share any.
const SHARING: [(usize, usize); 7] = [(700, 1), (650, 1), (400, 4), (330, 1), (321, 40), (320, 1), (20, 1)];

#[test]
fn attention_over_shared_and_consecutive_blocks() {
    compare(&[Dtype::F32, Dtype::Bf16], |comparison| {
        for (lengths, layout) in [
            (&SHARING[..], Layout::Shared(5)),
            (&SHARING[..2], Layout::Shared(1)),
            (&SHARING[3..5], Layout::Consecutive),
        ] {
            let pool = (layout, KvFormat::Float);
            check_in(comparison, "grouped", lengths, pool, false, |make| plain(make, 6, 2, 64));
            check_in(comparison, "windowed", lengths, pool, false, |make| Attention {
                window: Some(200),
                ..plain(make, 2, 1, 64)
            });
            check_in(comparison, "latent", lengths, pool, false, latent);
        }
    });
}

/// Long enough for CUDA to read the prefixes once: two groups, the first with a longer prefix inside it.
#[test]
fn cascade_attention_joins_decodes_drafts_and_chunks() {
    let first = [(4500, 1), (4490, 3), (2300, 1), (2250, 70), (2240, 1)];
    let second = [(20, 1), (2400, 1), (2300, 8), (2241, 1)];
    let lengths = [&first[..], &second].concat();
    compare(&[Dtype::Bf16], |comparison| {
        for format in [KvFormat::Float, KvFormat::Affine8] {
            let pool = (Layout::Shared(35), format);
            check_in(comparison, "gated", &lengths, pool, true, |make| with_head_norms(make, plain(make, 3, 1, 64)));
            check_in(comparison, "narrow", &lengths, pool, false, |make| plain(make, 4, 2, 24));
        }
    });
}

/// The portable form takes these one by one, over slices of their long runs.
#[test]
fn long_sequences_decode_over_runs_of_blocks() {
    compare(&[Dtype::F32], |comparison| {
        for layout in [Layout::Shared(9), Layout::Shared(1)] {
            let lengths = [(2100, 1), (2200, 1), (90, 1), (70, 1)];
            check_in(comparison, "long", &lengths, (layout, KvFormat::Float), false, |make| plain(make, 4, 2, 128));
        }
    });
}

#[test]
fn sinks_join_the_softmax_over_runs_of_blocks() {
    compare(&[Dtype::F32], |comparison| {
        check_in(comparison, "sinks", &[(2100, 1), (2200, 1)], (Layout::Shared(9), KvFormat::Float), false, |make| {
            Attention { sinks: Some(make.array(&[4], 7.0, 2.0, Dtype::F32)), ..plain(make, 4, 2, 128) }
        });
    });
}

/// With 128 heads over 1,500 entries, 128 MiB hold the f32 scores of 174 queries.
#[test]
fn unfused_attention_takes_long_chunks_in_blocks() {
    type Spec = fn(&Maker) -> Attention;
    let kinds: [(&str, Spec); 3] = [
        ("causal", |make| plain(make, 128, 1, 8)),
        ("windowed", |make| Attention { window: Some(1400), ..plain(make, 128, 1, 8) }),
        ("masked", |make| Attention { causal: false, window: Some(1400), ..plain(make, 128, 1, 8) }),
    ];
    compare(&[Dtype::F32], |comparison| {
        kinds.into_iter().for_each(|(name, spec)| check(comparison, name, &[(1320, 180)], false, spec));
    });
}

/// The forms choose their codes differently, so only the tolerance of 16 bits can be asked of them.
#[test]
fn attention_over_eight_bits() {
    compare(&[Dtype::Bf16, Dtype::F16], |comparison| {
        for (lengths, layout) in
            [(&SHARING[..], Layout::Shared(5)), (BATCHES[0], Layout::Consecutive), (BATCHES[3], Layout::Scattered)]
        {
            let pool = (layout, KvFormat::Affine8);
            check_in(comparison, "normed", lengths, pool, false, |make| with_head_norms(make, plain(make, 4, 2, 128)));
            check_in(comparison, "padded, windowed", lengths, pool, false, |make| Attention {
                window: Some(100),
                ..plain(make, 2, 1, 24)
            });
            check_in(comparison, "latent", lengths, pool, false, latent);
        }
    });
}

/// With zero queries every visible entry weighs the same. So if value `i` is the `i`th unit vector, the output shows
/// exactly which entries were visible.
#[test]
fn a_window_reaches_equally_far_each_way_unless_causal() {
    const LEN: usize = 128;
    for ops in [tuned(Dtype::F32), tuned(Dtype::Bf16), portable(Dtype::F32)] {
        let make = Maker::new(ops, Dtype::Bf16);
        let units: Vec<f32> = (0..LEN * LEN).map(|at| f32::from(at / LEN == at % LEN)).collect();
        let windows = [None, Some(1), Some(5), Some(70), Some(usize::MAX >> 40)];
        for (causal, window) in windows.into_iter().flat_map(|window| [(true, window), (false, window)]) {
            for (kv_len, new) in [(0, 128), (30, 70), (90, 1)] {
                let spec = Attention { causal, window, rope: None, ..plain(&make, 1, 1, LEN) };
                let mut pool = Pool::new(&make, &spec, KvFormat::Float, LEN / BLOCK_SIZE);
                pool.fill(0..2, |block, row, _| units[(block as usize * BLOCK_SIZE + row) * LEN..][..LEN].to_vec());
                let sequence =
                    BatchSequence { rows: 0..new, kv_len, tables: tables(vec![0, 1]), ..BatchSequence::default() };
                let dtype = make.ops.activation_dtype();
                let zeros = HiddenStates::new(make.ops.zeros(&[new, LEN], dtype));
                let values =
                    HiddenStates::new(make.ops.upload_as(&units[kv_len * LEN..][..new * LEN], &[new, LEN], dtype));
                let inputs = Projections { queries: &zeros, keys: &zeros, values: Some(&values), gate: None };
                let output = make.step(&mut pool.cache, &[sequence], text_position, |batch| {
                    make.ops.attend(inputs, &spec, batch, 0)
                });
                for (own, weights) in (kv_len..).zip(output.chunks(LEN)) {
                    let is_near = |entry: usize| window.is_none_or(|window| entry.abs_diff(own) < window);
                    let expected: Vec<usize> =
                        (0..kv_len + new).filter(|&entry| is_near(entry) && (!causal || entry <= own)).collect();
                    let actual: Vec<usize> = (0..LEN).filter(|&entry| weights[entry] > 0.5 / LEN as f32).collect();
                    assert_eq!(actual, expected, "{:?}: entry {own}, causal {causal}, {window:?}", make.ops.form());
                    assert!(spec.visible(own, kv_len + new).eq(expected));
                }
            }
        }
    }
}

/// On a card with little shared memory, these take each of the tighter layouts.
#[test]
#[ignore = "slow on a CPU"]
fn the_widest_heads() {
    compare(&[Dtype::Bf16], |comparison| {
        for (lengths, format) in [
            (&[(200, 1), (63, 1)][..], KvFormat::Float),
            (&[(70, 5), (128, 1)], KvFormat::Float),
            (&[(70, 5), (128, 1)], KvFormat::Affine8),
        ] {
            let pool = (Layout::Scattered, format);
            for (heads, dim) in [(8, 256), (16, 320), (3, 384), (18, 512)] {
                let name = format!("{heads} heads of {dim}");
                check_in(comparison, &name, lengths, pool, true, |make| {
                    with_head_norms(make, plain(make, heads, 1, dim))
                });
            }
            check_in(comparison, "latent", lengths, pool, false, |make| wide_latent(make, 20));
        }
    });
}

fn wide_latent(make: &Maker, heads: usize) -> Attention {
    Attention { latent: true, value_dim: 512, rope: Some(rope(make, 32, 512, true, 1.0)), ..plain(make, heads, 1, 576) }
}

#[test]
#[ignore = "slow on a CPU"]
fn attention_at_real_shapes() {
    compare(&[Dtype::Bf16], |comparison| {
        for batch in [&[(8000, 1)][..], &[(600, 1); 9], &[(0, 512)], &[(700, 1), (1000, 200)]] {
            for (heads, kv_heads, dim) in [(15, 5, 64), (32, 8, 128), (32, 4, 128), (16, 2, 256), (16, 2, 512)] {
                let name = format!("{heads}/{kv_heads} heads of {dim}");
                check(comparison, &name, batch, false, |make| with_head_norms(make, plain(make, heads, kv_heads, dim)));
            }
        }
        check(comparison, "tower", &[(0, 1024)], false, |make| Attention { causal: false, ..plain(make, 12, 12, 64) });
        check(comparison, "latent", &[(500, 1), (100, 40)], false, |make| wide_latent(make, 16));
    });
}

#[test]
#[ignore = "slow on a CPU"]
fn cascade_attention_at_real_shapes() {
    compare(&[Dtype::Bf16], |comparison| {
        for format in [KvFormat::Float, KvFormat::Affine8] {
            let mut lengths = vec![(1100, 1); 6];
            lengths.extend([(1030, 70), (1200, 2), (1024, 8)]);
            for (heads, kv_heads, dim) in [(8, 2, 128), (8, 1, 256), (130, 1, 64)] {
                let name = format!("{heads}/{kv_heads} heads of {dim}");
                let pool = (Layout::Shared(16), format);
                check_in(comparison, &name, &lengths, pool, false, |make| plain(make, heads, kv_heads, dim));
            }
            check_in(comparison, "latent", &lengths, (Layout::Shared(16), format), false, |make| wide_latent(make, 16));
        }
    });
}
