//! Attention with no KV cache, on the CPU against the portable form.

use tailrace_mlx::Dtype;
use tailrace_ops::{Batch, BatchSequence, CachelessAttention, KvCache, KvFormat};
use tailrace_types::PoolSize;

use crate::harness::{compare_on_cpu, read};

#[test]
fn ragged_sequences_with_and_without_a_relative_bias() {
    // One token, half a panel, a panel and one more, and more queries than a task takes.
    let lengths = [1, 8, 17, 270, 3];
    let tokens = lengths.iter().sum();
    compare_on_cpu(&[Dtype::F32], |comparison| {
        for (dim, reach) in [(32, None), (12, Some(20)), (8, Some(0))] {
            comparison.case(format!("heads of {dim}, reach {reach:?}"), |make| {
                let inputs = [(); 3].map(|()| make.tokens(tokens, 3 * dim));
                let relative_bias = reach.map(|reach| make.array(&[3, 2 * reach + 1], 0.0, 3.0, Dtype::F32));
                let spec = CachelessAttention { heads: 3, scale: 0.4, relative_bias };
                let mut cache = KvCache::new(&make.ops, &[], KvFormat::Float, PoolSize::default());
                let sequences = BatchSequence::fresh(&lengths);
                let mut batch = Batch { sequences, positions: vec![[0; 3]; tokens], ..Batch::new(&mut cache) };
                let ops = &make.ops;
                vec![read(&ops.step(&mut batch, |batch| ops.attend_cacheless(inputs.each_ref(), &spec, batch)))]
            });
        }
    });
}
