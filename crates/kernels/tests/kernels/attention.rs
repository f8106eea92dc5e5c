use tailrace_kernels::{Attention, Cache, Cpu, Entries, Projections, Rows, Sequence};
use tailrace_types::{BLOCK_SIZE, BlockId};

use crate::{PRECISIONS, Precision, Random, Stored, assert_close, cpus, dot};

/// `kv_len`, the number of new tokens, and how many blocks are those of the sequence before.
const SEQUENCES: [(usize, usize, usize); 8] =
    [(0, 1, 0), (700, 1, 0), (660, 1, 10), (650, 2, 9), (300, 20, 4), (100, 3, 1), (0, 110, 0), (50, 1, 0)];
const BLOCKS: usize = 31;
const SCALE: f32 = 0.4;

fn tables() -> Vec<Vec<BlockId>> {
    // Runs of three blocks, in descending order.
    let mut ids = (0..).map(|index| 27 - index / 3 * 3 + index % 3);
    let mut tables: Vec<Vec<BlockId>> = Vec::new();
    for (kv_len, new, shared) in SEQUENCES {
        let mut table = tables.last().map_or(Vec::new(), |last| last[..shared].to_vec());
        table.resize_with((kv_len + new).div_ceil(BLOCK_SIZE), || ids.next().unwrap());
        tables.push(table);
    }
    tables
}

fn row(table: &[BlockId], head: usize, entry: usize) -> usize {
    (head * BLOCKS + table[entry / BLOCK_SIZE] as usize) * BLOCK_SIZE + entry % BLOCK_SIZE
}

fn check(cpu: &Cpu, spec: &Attention, latent: bool, precision: Precision) {
    let Attention { heads, kv_heads, key_dim, value_dim, .. } = *spec;
    let mut random = Random(4);
    let tokens = SEQUENCES.iter().map(|(_, new, _)| new).sum();
    let widths = [heads * key_dim, kv_heads * key_dim, kv_heads * value_dim];
    let [queries, keys, values] = widths.map(|width| random.values(tokens * width, 2.0));
    let tables = tables();
    let mut end = 0;
    let sequences = tables.iter().zip(SEQUENCES).map(|(table, (kv_len, new, _))| {
        end += new;
        Sequence { tokens: end - new..end, kv_len, table, bidirectional: &[], outreaches_window: false }
    });
    let sequences: Vec<_> = sequences.collect();
    // Rows that no sequence has written hold NaN, which must never be read.
    let mut stores = [key_dim, value_dim].map(|dim| {
        let mut pool = vec![f32::NAN; kv_heads * BLOCKS * BLOCK_SIZE * dim];
        for (sequence, head) in sequences.iter().flat_map(|sequence| (0..kv_heads).map(move |head| (sequence, head))) {
            for entry in 0..sequence.kv_len {
                pool[row(sequence.table, head, entry) * dim..][..dim].copy_from_slice(&random.values(dim, 2.0));
            }
        }
        Stored::new(pool, precision)
    });
    let [stored_keys, stored_values] = stores.each_mut().map(|store| Entries::Dense(store.floats_mut()));
    let inputs = Projections {
        queries: Rows::new(&queries, widths[0]),
        keys: Rows::new(&keys, widths[1]),
        values: (!latent).then(|| Rows::new(&values, widths[2])),
        gate: None,
        positions: &vec![[0; 3]; tokens],
        scales: &vec![SCALE; tokens],
    };
    let mut out = vec![f32::NAN; tokens * heads * value_dim];
    cpu.attend(
        spec,
        &inputs,
        Cache { keys: stored_keys, values: (!latent).then_some(stored_values) },
        &sequences,
        &mut out,
    );

    let rounded = [keys, values].map(|values| Stored::new(values, precision).exact());
    let mut expected = Vec::new();
    let mut token = 0;
    let cached = stores.each_ref().map(Stored::exact);
    for (table, (kv_len, new, _)) in tables.iter().zip(SEQUENCES) {
        let entry = |kind: usize, head: usize, index: usize| {
            let dim = [key_dim, value_dim][kind];
            &cached[kind][row(table, head, index) * dim..][..dim]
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
            chunked: false,
            sinks: None,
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
