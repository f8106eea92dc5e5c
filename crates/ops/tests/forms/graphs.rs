//! Steps that CUDA captures as graphs. On other devices they run eagerly, and must give the same results.

use std::{cell::Cell, ops::Range};

use tailrace_mlx::{Dtype, Error, catch, device::Device};
use tailrace_ops::{
    Attention, Batch, BatchSequence, Conv, Fused, GatedDelta, GraphKind, HiddenStates, KvCache, KvFormat,
    LayerCacheSpec, Linear, Ops, Projections, Token,
};
use tailrace_types::{BlockId, PoolSize};

use crate::{
    attention::plain,
    harness::{Maker, assert_within, compare, read, text_position, tuned},
    pool::{Layout, Pool, tables},
    recurrent::{Slots, in_slots},
};

fn cache(ops: &Ops) -> KvCache {
    let spec = LayerCacheSpec::Kv { heads: 2, key_dim: 8, value_dim: None, window: None, rope: None };
    KvCache::new(ops, &[spec], KvFormat::Float, PoolSize { full_blocks: 4, ..PoolSize::default() })
}

/// One token for one sequence, with three entries before it in this block.
fn decode(
    ops: &Ops,
    cache: &mut KvCache,
    block: BlockId,
    forward: impl FnMut(&mut Batch<'_>) -> HiddenStates,
) -> Result<Vec<f32>, Error> {
    let mut batch = Batch {
        sequences: vec![BatchSequence {
            rows: 0..1,
            kv_len: 3,
            tables: tables(vec![block]),
            ..BatchSequence::default()
        }],
        tokens: vec![Token::Id(1)],
        positions: vec![[3; 3]],
        allow_cuda_graph: true,
        ..Batch::new(cache)
    };
    catch(|| read(&ops.step(&mut batch, forward)))
}

pub fn has_graphs(ops: &Ops) -> bool {
    !ops.graph_sizes(GraphKind::Decode, 1).is_empty()
}

/// So many tokens for each sequence, all but the first of them drafts. Those with none sit the step out.
fn with_drafts<'a>(cache: &'a mut KvCache, sequences: &[BatchSequence], counts: &[usize]) -> Batch<'a> {
    let mut batch = Batch { allow_cuda_graph: true, ..Batch::new(cache) };
    for (sequence, &count) in sequences.iter().zip(counts).filter(|&(_, &count)| count > 0) {
        let rows = batch.token_count()..batch.token_count() + count;
        batch.tokens.extend(rows.clone().map(|row| Token::Id((row + count) as u32)));
        batch.positions.extend((sequence.kv_len..).take(count).map(text_position));
        batch.sequences.push(BatchSequence { rows, has_drafts: count > 1, ..sequence.clone() });
    }
    batch
}

#[test]
fn a_graph_keeps_its_weights_alive_and_refuses_blocks_outside_the_pool() {
    let make = Maker::new(tuned(Dtype::F32), Dtype::F32);
    let ops = &make.ops;
    let table = make.matrix(&[40, 32], None);
    let expected = table.arrays()[0].to_vec::<f32>()[32..64].to_vec();
    let calls = Cell::new(0);
    let embed = |batch: &mut Batch<'_>| {
        calls.update(|calls| calls + 1);
        ops.embed(&table, 1.0, batch)
    };
    let mut cache = cache(ops);
    for block in [0, 3] {
        assert_eq!(decode(ops, &mut cache, block, embed).unwrap(), expected);
    }
    assert!(decode(ops, &mut cache, 4, embed).unwrap_err().to_string().contains("outside a pool of 4"));
    assert_eq!(calls.get(), if ops.device() == Device::Cuda { 1 } else { 2 });
    if ops.device() != Device::Cuda {
        return;
    }
    drop(table);
    // These would take over the table's memory if it had been freed.
    let _others = [(); 8].map(|()| ops.zeros(&[40, 32], Dtype::F32));
    assert_eq!(decode(ops, &mut cache, 0, |_| unreachable!("the graph is replayed")).unwrap(), expected);
}

/// The first ten sequences share a prefix, and the other nine share nothing.
#[test]
fn one_capture_serves_a_smaller_batch_with_or_without_a_shared_prefix() {
    let lengths: Vec<_> = (0..19).map(|index| (if index < 10 { 600 } else { 0 } + 3 * index, 1)).collect();
    compare(&[Dtype::F32, Dtype::Bf16], |comparison| {
        comparison.case("decodes", |make| {
            let spec = plain(make, 4, 2, 64);
            let table = make.matrix(&[40, 512], None);
            let (mut pool, sequences) = Pool::with_history(make, &spec, KvFormat::Float, &lengths, Layout::Shared(9));
            let calls = Cell::new(0);
            let forward = |batch: &mut Batch<'_>| {
                calls.update(|calls| calls + 1);
                let [queries, keys, values] = make.ops.embed(&table, 10.0, batch).split([256, 128, 128]);
                let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: None };
                make.ops.attend(inputs, &spec, batch, 0)
            };
            let outputs = [0..10, 10..19, 1..10].map(|chosen| {
                let mut batch = Batch { allow_cuda_graph: true, ..Batch::new(&mut pool.cache) };
                for (row, sequence) in sequences[chosen].iter().enumerate() {
                    batch.sequences.push(BatchSequence { rows: row..row + 1, ..sequence.clone() });
                    batch.tokens.push(Token::Id(row as u32));
                    batch.positions.push(text_position(sequence.kv_len));
                }
                read(&make.ops.step(&mut batch, forward))
            });
            assert_eq!(calls.get(), if has_graphs(&make.ops) { 1 } else { 3 });
            outputs.into()
        });
    });
}

/// The first nine sequences share a prefix that is long enough to be split, and their drafts cross into a new block.
#[test]
fn one_capture_verifies_any_division_of_its_rows_as_an_eager_step_does() {
    let lengths: Vec<_> = (0..9).map(|index| (630 + index, 12)).chain([(0, 12)]).collect();
    let divisions: [&[usize]; 4] = [&[12], &[0, 1, 0, 0, 0, 0, 0, 0, 5, 3], &[1, 1, 4, 1, 1, 1, 1, 1, 1], &[0, 0, 10]];
    compare(&[Dtype::F32, Dtype::Bf16], |comparison| {
        for window in [None, Some(100)] {
            comparison.case(format!("window {window:?}"), |make| {
                let ops = &make.ops;
                let spec = Attention { window, ..plain(make, 4, 2, 64) };
                let table = make.matrix(&[40, 512], None);
                let (mut pool, sequences) =
                    Pool::with_history(make, &spec, KvFormat::Float, &lengths, Layout::Shared(9));
                let calls = Cell::new(0);
                let forward = |batch: &mut Batch<'_>| {
                    calls.update(|calls| calls + usize::from(batch.allow_cuda_graph));
                    let [queries, keys, values] = ops.embed(&table, 10.0, batch).split([256, 128, 128]);
                    batch.hidden_states = Some(ops.concatenate(&[&values, &queries]));
                    let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: None };
                    ops.attend(inputs, &spec, batch, 0)
                };
                let outputs = divisions.map(|counts| {
                    let [replayed, eager] = [true, false].map(|allow_cuda_graph| {
                        let mut batch = Batch { allow_cuda_graph, ..with_drafts(&mut pool.cache, &sequences, counts) };
                        [read(&ops.step(&mut batch, forward)), read(&batch.hidden_states.unwrap())]
                    });
                    assert_within(&replayed[0], &eager[0], if ops.dtype() == Dtype::F32 { 1e-6 } else { 1e-2 });
                    assert_eq!(replayed[1], eager[1]);
                    replayed
                });
                assert_eq!(calls.get(), if has_graphs(ops) { 1 } else { divisions.len() });
                outputs.concat()
            });
        }
    });
}

/// The drafts cross a block, and the length at which CUDA splits the entries in another way.
#[test]
fn a_lone_sequences_drafts_get_the_very_bits_of_one_token_steps() {
    let cases = [
        (Dtype::Bf16, None, [4, 2, 64], None, 2040),
        (Dtype::Bf16, Some((4, 64)), [6, 2, 128], Some(100), 220),
        (Dtype::F16, None, [20, 1, 96], None, 58),
        (Dtype::Bf16, Some((8, 32)), [40, 1, 64], None, 0),
    ];
    for (dtype, format, [heads, kv_heads, dim], window, length) in cases {
        let make = Maker::new(tuned(dtype), dtype);
        let ops = &make.ops;
        let spec = Attention { window, ..plain(&make, heads, kv_heads, dim) };
        let widths = [heads * dim, kv_heads * dim, kv_heads * dim];
        let table = make.matrix(&[40, 640], None);
        let norm = make.norm(false, 640, 640);
        let [qkv, output] = [[widths.iter().sum(), 640], [48, widths[0]]]
            .map(|shape| Linear::new(vec![make.matrix(&shape, format)], None));
        let forward = |batch: &mut Batch<'_>| {
            let normed = Fused { norm: Some(&norm), ..Fused::default() };
            let [queries, keys, values] = ops.linear(&ops.embed(&table, 1.0, batch), &qkv, normed).split(widths);
            let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: None };
            ops.linear(&ops.attend(inputs, &spec, batch, 0), &output, Fused { f32_output: true, ..Fused::default() })
        };
        let (mut pool, sequences) =
            Pool::with_history(&make, &spec, KvFormat::Float, &[(length, 16)], Layout::Shared(0));
        let mut step = |offsets: Range<usize>| {
            let sequence = BatchSequence { kv_len: length + offsets.start, ..sequences[0].clone() };
            let tokens = offsets.clone().map(|offset| Token::Id(offset as u32)).collect();
            let mut batch = Batch { tokens, ..with_drafts(&mut pool.cache, &[sequence], &[offsets.len()]) };
            read(&ops.step(&mut batch, forward))
        };
        let one_by_one: Vec<f32> = (0..16).flat_map(|offset| step(offset..offset + 1)).collect();
        for count in [16, 11, 3] {
            assert_eq!(step(0..count), one_by_one[..48 * count], "{count} rows of {dtype:?} after {length} entries");
        }
    }
}

#[test]
fn a_replayed_step_commits_only_the_accepted_drafts() {
    let steps: [(&[usize], &[usize]); 3] = [(&[12], &[7]), (&[4, 1, 3, 2], &[1, 2, 0]), (&[1, 0, 0, 8], &[0])];
    compare(&[Dtype::F32, Dtype::Bf16], |comparison| {
        comparison.case("a convolution and a delta rule", |make| {
            let ops = &make.ops;
            let table = make.matrix(&[40, 104], None);
            let conv = Conv::new(make.array(&[4, 96], 0.0, 1.0, ops.vector_dtype()), None);
            let [rate, dt_bias] = [-1.0, -1.5].map(|center| make.array(&[2], center, 0.9, Dtype::F32));
            let shaped = Default::default();
            let delta = GatedDelta { key_heads: 1, value_heads: 2, key_dim: 32, value_dim: 16, rate, dt_bias, shaped };
            let mut slots = Slots::new(make, 96, [2, 16, 32]);
            let calls = Cell::new(0);
            let forward = |batch: &mut Batch<'_>| {
                calls.update(|calls| calls + 1);
                let [x, dt_beta, _] = ops.embed(&table, 8.0, batch).split([96, 4, 4]);
                ops.gated_delta(&ops.conv(&x, &conv, batch, 0), &dt_beta, &delta, batch, 0)
            };
            let mut outputs = Vec::new();
            for (counts, rejected) in steps {
                let mut batch = with_drafts(&mut slots.cache, &in_slots(&[(5, 1); 4]), counts);
                outputs.push(read(&ops.step(&mut batch, forward)));
                let uncommitted = batch.uncommitted;
                ops.commit(&mut slots.cache, uncommitted, rejected);
                outputs.extend(slots.states());
            }
            assert_eq!(calls.get(), if has_graphs(ops) { 1 } else { steps.len() });
            outputs
        });
    });
}

#[test]
fn the_inputs_that_graphs_keep_for_their_commits_pin_no_large_blocks() {
    const WIDE: usize = 16_384;
    let make = Maker::new(tuned(Dtype::F32), Dtype::F32);
    let ops = &make.ops;
    if !has_graphs(ops) {
        return;
    }
    let [wide, narrow] = [WIDE, 96].map(|width| make.matrix(&[24, width], None));
    let conv = Conv::new(make.array(&[4, 96], 0.0, 1.0, Dtype::F32), None);
    let mut slots = Slots::new(&make, 96, [1, 1, 1]);
    let before = ops.memory().active;
    for rows in [8, 7, 2] {
        let layer = |batch: &mut Batch<'_>| {
            drop(ops.embed(&wide, 1.0, batch));
            ops.conv(&ops.embed(&narrow, 1.0, batch), &conv, batch, 0)
        };
        let mut batch = with_drafts(&mut slots.cache, &in_slots(&[(5, 1)]), &[rows]);
        ops.step(&mut batch, |batch| [(); 6].map(|()| layer(batch))[5].clone());
    }
    let wide_bytes = 8 * WIDE * Dtype::F32.size();
    let grown = ops.memory().active - before;
    assert!(grown < 2 * wide_bytes, "the graphs took {grown} bytes, where one wide result takes {wide_bytes}");
}

#[test]
fn each_kv_cache_keeps_graphs_of_its_own() {
    let make = Maker::new(tuned(Dtype::F32), Dtype::F32);
    let ops = &make.ops;
    let mut models = [(); 2].map(|()| (make.matrix(&[40, 32], None), cache(ops)));
    let calls = Cell::new(0);
    for index in [0, 1, 0, 1] {
        let (table, cache) = &mut models[index];
        let embedded = decode(ops, cache, 0, |batch| {
            calls.update(|calls| calls + 1);
            ops.embed(table, 1.0, batch)
        });
        assert_eq!(embedded.unwrap(), table.arrays()[0].to_vec::<f32>()[32..64]);
    }
    assert_eq!(calls.get(), if has_graphs(ops) { 2 } else { 4 });
}

#[test]
fn a_stock_op_is_refused_only_in_a_step_that_cuda_would_capture() {
    let make = Maker::new(tuned(Dtype::F32), Dtype::F32);
    let table = make.matrix(&[40, 32], None);
    let negated = decode(&make.ops, &mut cache(&make.ops), 0, |batch| {
        HiddenStates::new(make.ops.embed(&table, 1.0, batch).to_array().negative())
    });
    if make.ops.device() == Device::Cuda {
        assert!(negated.unwrap_err().to_string().contains("from a stock op"));
    } else {
        assert_eq!(negated.unwrap(), table.arrays()[0].negative().to_vec::<f32>()[32..64]);
    }
}
