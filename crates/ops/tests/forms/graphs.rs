//! Steps that CUDA captures as graphs. On other devices they run eagerly, and must give the same results.

use std::cell::Cell;

use tailrace_mlx::{Dtype, Error, catch, device::Device};
use tailrace_ops::{Batch, BatchSequence, HiddenStates, KvCache, KvFormat, LayerCacheSpec, Ops, Projections, Token};
use tailrace_types::{BlockId, PoolSize};

use crate::{
    attention::plain,
    harness::{Maker, compare, read, text_position, tuned},
    pool::{Layout, Pool, tables},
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
            assert_eq!(calls.get(), if make.ops.graph_batch_sizes(10).is_empty() { 3 } else { 1 });
            outputs.into()
        });
    });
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
