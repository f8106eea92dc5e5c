use tailrace_kernels::{Attention, Cache, Cpu, Projections, Rows};

use crate::{PRECISIONS, Precision, Random, Stored, assert_close, cpus, dot};

/// `kv_len`, and the number of new tokens.
const SEQUENCES: [(usize, usize); 5] = [(0, 1), (700, 1), (100, 3), (0, 110), (50, 1)];
const SCALE: f32 = 0.4;

fn check(cpu: &Cpu, spec: &Attention, latent: bool, precision: Precision) {
    let Attention { heads, kv_heads, key_dim, value_dim, .. } = *spec;
    let mut random = Random(4);
    let tokens = SEQUENCES.iter().map(|(_, new)| new).sum();
    let widths = [heads * key_dim, kv_heads * key_dim, kv_heads * value_dim];
    let [queries, keys, values] = widths.map(|width| random.values(tokens * width, 2.0));
    // Spare room holds NaN, which must never be read.
    let mut stores = SEQUENCES.map(|(kv_len, new)| {
        [key_dim, value_dim].map(|dim| {
            let head = |_| [random.values(kv_len * dim, 2.0), vec![f32::NAN; (new + 2) * dim]].concat();
            Stored::new((0..kv_heads).flat_map(head).collect(), precision)
        })
    });
    let mut end = 0;
    let caches = stores.iter_mut().zip(SEQUENCES).map(|([keys, values], (kv_len, new))| {
        end += new;
        Cache {
            tokens: end - new..end,
            kv_len,
            keys: keys.floats_mut(),
            values: (!latent).then(|| values.floats_mut()),
        }
    });
    let inputs = Projections {
        queries: Rows::new(&queries, widths[0]),
        keys: Rows::new(&keys, widths[1]),
        values: (!latent).then(|| Rows::new(&values, widths[2])),
        gate: None,
        positions: &vec![[0; 3]; tokens],
        scales: &vec![SCALE; tokens],
    };
    let mut out = vec![f32::NAN; tokens * heads * value_dim];
    cpu.attend(spec, &inputs, &mut caches.collect::<Vec<_>>(), &mut out);

    let rounded = [keys, values].map(|values| Stored::new(values, precision).exact());
    let mut expected = Vec::new();
    let mut token = 0;
    for (store, (kv_len, new)) in stores.iter().zip(SEQUENCES) {
        let cached = store.each_ref().map(Stored::exact);
        let entry = |kind: usize, head: usize, index: usize| {
            let dim = [key_dim, value_dim][kind];
            &cached[kind][(head * (kv_len + new + 2) + index) * dim..][..dim]
        };
        for own in kv_len..kv_len + new {
            let first = spec.window.map_or(0, |window| (own + 1).saturating_sub(window));
            let seen = first..if spec.causal { own + 1 } else { kv_len + new };
            for head in 0..heads {
                let query = &queries[(token * heads + head) * key_dim..];
                let kv_head = head / (heads / kv_heads);
                for (kind, dim) in [key_dim, value_dim].into_iter().enumerate().take(if latent { 1 } else { 2 }) {
                    assert_eq!(entry(kind, kv_head, own), &rounded[kind][(token * kv_heads + kv_head) * dim..][..dim]);
                }
                let mut sums = vec![0.0; value_dim];
                let mut total = 0.0;
                for index in seen.clone() {
                    let weight = (dot(query, entry(0, kv_head, index)) * f64::from(SCALE)).exp();
                    total += weight;
                    for (sum, value) in sums.iter_mut().zip(entry(usize::from(!latent), kv_head, index)) {
                        *sum += weight * value;
                    }
                }
                expected.extend(sums.iter().map(|sum| sum / total));
            }
            token += 1;
        }
    }
    assert_close(&out, &expected, 1e-5, &format!("{spec:?} {precision:?}"));
}

#[test]
fn a_ragged_batch_matches_a_plain_softmax() {
    let shapes = [
        ([6, 2, 16, 16], true, None, false),
        ([2, 2, 10, 7], true, Some(20), false),
        ([2, 1, 8, 32], false, None, false),
        ([5, 1, 24, 16], true, Some(300), true),
    ];
    for (index, ([heads, kv_heads, key_dim, value_dim], causal, window, latent)) in shapes.into_iter().enumerate() {
        let clip = None;
        let query_norm = None;
        let key_norm = None;
        let norm_after_rope = false;
        let rope = None;
        let spec = Attention {
            heads,
            kv_heads,
            key_dim,
            value_dim,
            causal,
            window,
            clip,
            query_norm,
            key_norm,
            norm_after_rope,
            rope,
        };
        for (rotation, cpu) in cpus().iter().enumerate() {
            check(cpu, &spec, latent, PRECISIONS[(index + rotation) % 3]);
        }
    }
}
