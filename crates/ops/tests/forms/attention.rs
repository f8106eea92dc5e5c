use std::rc::Rc;

use tailrace_mlx::Dtype;
use tailrace_ops::{Attention, HiddenStates, KvCopy, LayerCache, Projections, QueryScaling, Rope};

use crate::harness::{Comparison, DTYPES, Maker, compare, portable, text_position, token_count, tuned};

/// As `(kv_len, new)`: decode alone, a batch of decodes, a first chunk, and chunks mixed with decodes.
const BATCHES: [&[(usize, usize)]; 4] =
    [&[(37, 1)], &[(0, 1), (300, 1), (64, 1)], &[(0, 70)], &[(129, 1), (50, 65), (3, 2)]];

fn rope(make: &Maker, pairs: usize, first: usize, interleaved: bool, scale: f32) -> Rc<Rope> {
    let frequencies: Vec<f32> = (0..pairs).map(|pair| 1000f32.powf(-(pair as f32) / pairs as f32)).collect();
    let axes: Vec<u32> = (0..pairs as u32).map(|pair| pair % 3).collect();
    Rc::new(make.ops.rope(&frequencies, &axes, first, interleaved, scale))
}

fn plain(make: &Maker, heads: usize, kv_heads: usize, dim: usize) -> Attention {
    Attention {
        heads,
        kv_heads,
        key_dim: dim,
        value_dim: dim,
        latent: false,
        scale: 1.5 / (dim as f32).sqrt(),
        causal: true,
        window: None,
        clip: None,
        query_norm: None,
        key_norm: None,
        norm_after_rope: false,
        rope: Some(rope(make, dim / 2, 0, false, 1.0)),
        query_scaling: None,
    }
}

fn with_head_norms(make: &Maker, spec: Attention) -> Attention {
    let norm = || Some(make.norm(false, spec.key_dim, spec.key_dim));
    Attention { query_norm: norm(), key_norm: norm(), ..spec }
}

/// With `odd`, the output is gated and the three axes of each position differ.
fn check(
    comparison: &mut Comparison,
    name: &str,
    sequences: &[(usize, usize)],
    odd: bool,
    spec: impl Fn(&Maker) -> Attention,
) {
    comparison.case(format!("{name} over {sequences:?}"), |make| {
        let spec = spec(make);
        let count = token_count(sequences);
        let cache = |entries: usize, dim| make.array(&[1, spec.kv_heads, entries + 5, dim], 0.0, 1.0, make.ops.dtype());
        let layer_cache = |&(kv_len, new): &(usize, usize)| LayerCache::Kv {
            keys: cache(kv_len + new, spec.key_dim),
            values: (!spec.latent).then(|| cache(kv_len + new, spec.value_dim)),
        };
        let mut caches: Vec<_> = sequences.iter().map(layer_cache).collect();
        let [queries, keys] = [spec.heads, spec.kv_heads].map(|heads| make.tokens(count, heads * spec.key_dim));
        let [gate, values] = [spec.heads, spec.kv_heads].map(|heads| make.tokens(count, heads * spec.value_dim));
        let values = (!spec.latent).then_some(&values);
        let gate = odd.then_some(&gate);
        let inputs = Projections { queries: &queries, keys: &keys, values, gate };
        let position =
            |index| if odd { [index as i32, index as i32 / 7, index as i32 % 7] } else { text_position(index) };
        let mut outputs =
            vec![make.step(&mut caches, sequences, position, |batch| make.ops.attend(inputs, &spec, batch, 0))];
        for (keys, values) in caches.iter().map(LayerCache::arrays) {
            outputs.extend(std::iter::once(keys).chain(values).map(|cache| cache.to_vec()));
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
                query_scaling: Some(QueryScaling { beta: 0.3, period: 32 }),
                ..plain(make, 3, 1, 48)
            });
        }
        for dim in [16, 64, 72] {
            check(comparison, "tower", &[(0, 100)], true, |make| Attention { causal: false, ..plain(make, 2, 2, dim) });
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
                let cache = || make.ops.upload_as(&units, &[1, 1, LEN, LEN], make.ops.dtype());
                let mut caches = [LayerCache::Kv { keys: cache(), values: Some(cache()) }];
                let dtype = make.ops.activation_dtype();
                let zeros = HiddenStates::new(make.ops.zeros(&[new, LEN], dtype));
                let values =
                    HiddenStates::new(make.ops.upload_as(&units[kv_len * LEN..][..new * LEN], &[new, LEN], dtype));
                let inputs = Projections { queries: &zeros, keys: &zeros, values: Some(&values), gate: None };
                let output = make.step(&mut caches, &[(kv_len, new)], text_position, |batch| {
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

#[test]
#[ignore = "slow on a CPU"]
fn attention_at_real_shapes() {
    compare(&[Dtype::Bf16], |comparison| {
        for batch in [&[(8000, 1)][..], &[(600, 1); 9], &[(0, 512)], &[(700, 1), (1000, 200)]] {
            for (heads, kv_heads, dim) in [(15, 5, 64), (32, 8, 128), (32, 4, 128), (16, 2, 256)] {
                let name = format!("{heads}/{kv_heads} heads of {dim}");
                check(comparison, &name, batch, false, |make| with_head_norms(make, plain(make, heads, kv_heads, dim)));
            }
        }
        check(comparison, "tower", &[(0, 1024)], false, |make| Attention { causal: false, ..plain(make, 12, 12, 64) });
        check(comparison, "latent", &[(500, 1), (100, 40)], false, |make| Attention {
            latent: true,
            value_dim: 512,
            rope: Some(rope(make, 32, 512, true, 1.0)),
            ..plain(make, 16, 1, 576)
        });
    });
}

#[test]
fn copying_a_kv_cache() {
    compare(&DTYPES, |comparison| {
        for (head, tail, first, interleaved) in [(20, 0..0, 0, false), (4, 11..30, 0, false), (0, 9..30, 16, true)] {
            comparison.case(format!("{head} and {tail:?}"), |make| {
                let source = make.array(&[1, 3, 30, 40], 0.0, 1.0, make.ops.dtype());
                let rope = rope(make, 8, first, interleaved, 1.3);
                let kv_copy = |rope_shift| {
                    make.ops.copy_kv(&source, &KvCopy { head, tail: tail.clone(), capacity: 50, rope_shift })
                };
                [None, Some((&*rope, -7))]
                    .map(|rope_shift| kv_copy(rope_shift).slice(2, 0..head + tail.len()).to_vec())
                    .into()
            });
        }
    });
}
