//! Steps that CUDA captures as graphs. On other devices they run eagerly, and must give the same results.

use std::cell::Cell;

use tailrace_mlx::{Dtype, Error, catch, device::Device};
use tailrace_ops::{Batch, BatchSequence, HiddenStates, LayerCache, Ops, Token};

use crate::harness::{Maker, read, tuned};

/// One token for one sequence, whose keys have this shape, with three entries before it.
fn decode(ops: &Ops, keys: [usize; 4], forward: impl FnMut(&mut Batch<'_>) -> HiddenStates) -> Result<Vec<f32>, Error> {
    let mut layers = [LayerCache::Kv { keys: ops.zeros(&keys, Dtype::F32), values: None }];
    let mut batch = Batch {
        sequences: vec![BatchSequence { rows: 0..1, kv_len: 3, layers: &mut layers }],
        tokens: vec![Token::Id(1)],
        positions: vec![[3; 3]],
        last_sampled: None,
        allow_cuda_graph: true,
    };
    catch(|| read(&ops.step(&mut batch, forward)))
}

#[test]
fn a_graph_keeps_its_weights_alive_and_refuses_other_kv_caches() {
    let make = Maker::new(tuned(Dtype::F32), Dtype::F32);
    let ops = &make.ops;
    let table = make.matrix(&[40, 32], None);
    let expected = table.arrays()[0].to_vec::<f32>()[32..64].to_vec();
    let calls = Cell::new(0);
    let embed = |batch: &mut Batch<'_>| {
        calls.update(|calls| calls + 1);
        ops.embed(&table, 1.0, batch)
    };
    for capacity in [4, 300] {
        assert_eq!(decode(ops, [1, 2, capacity, 8], embed).unwrap(), expected);
    }
    assert_eq!(calls.get(), if ops.device() == Device::Cuda { 1 } else { 2 });
    if ops.device() != Device::Cuda {
        return;
    }
    for keys in [[1, 2, 3, 8], [1, 1, 4, 8], [1, 2, 4, 4]] {
        assert!(decode(ops, keys, embed).unwrap_err().to_string().contains("a KV cache is full, or differs"));
    }
    drop(table);
    // These would take over the table's memory if it had been freed.
    let _others = [(); 8].map(|()| ops.zeros(&[40, 32], Dtype::F32));
    assert_eq!(decode(ops, [1, 2, 4, 8], |_| unreachable!("the graph is replayed")).unwrap(), expected);
}

#[test]
fn a_stock_op_is_refused_only_in_a_step_that_cuda_would_capture() {
    let make = Maker::new(tuned(Dtype::F32), Dtype::F32);
    let table = make.matrix(&[40, 32], None);
    let negated = decode(&make.ops, [1, 2, 4, 8], |batch| {
        HiddenStates::new(make.ops.embed(&table, 1.0, batch).to_array().negative())
    });
    if make.ops.device() == Device::Cuda {
        assert!(negated.unwrap_err().to_string().contains("from a stock op"));
    } else {
        assert_eq!(negated.unwrap(), table.arrays()[0].negative().to_vec::<f32>()[32..64]);
    }
}
