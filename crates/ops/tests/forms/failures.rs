//! Faults that must come back as errors.

use tailrace_mlx::{Array, Dtype, catch};
use tailrace_ops::{Batch, BatchSequence, LayerCache, Token};

use crate::harness::{Maker, both_forms, portable, read};

#[test]
fn an_error_that_polling_meets_is_kept_for_wait() {
    let ops = portable(Dtype::F32);
    let download = ops.download(vec![Array::from_slice(&[7u32], &[1]).failing_late()]);
    while !download.is_ready() {
        std::thread::yield_now();
    }
    assert!(download.is_ready());
    assert_eq!(catch(|| download.wait()).unwrap_err().to_string(), "[LateFailure] injected on the stream");
    assert_eq!(ops.download(vec![Array::from_slice(&[7u32], &[1])]).wait(), [[7]]);
}

#[test]
fn a_token_outside_the_vocabulary_is_refused_even_in_a_replayed_step() {
    for ops in both_forms() {
        let make = Maker::new(ops, Dtype::F32);
        let table = make.matrix(&[40, 32], None);
        let embed = |id| {
            let mut layers = [LayerCache::Kv { keys: make.ops.zeros(&[1, 1, 4, 8], Dtype::F32), values: None }];
            let mut batch = Batch {
                sequences: vec![BatchSequence { rows: 0..1, kv_len: 0, layers: &mut layers }],
                tokens: vec![Token::Id(id)],
                positions: vec![[0; 3]],
                last_sampled: None,
                allow_cuda_graph: true,
            };
            catch(|| read(&make.ops.step(&mut batch, |batch| make.ops.embed(&table, 1.0, batch))))
        };
        let rows = table.arrays()[0].to_vec::<f32>();
        assert_eq!(embed(0).unwrap(), rows[..32]);
        for id in [40, u32::MAX] {
            assert_eq!(embed(id).unwrap_err().to_string(), format!("embed: token {id} is outside the vocabulary"));
        }
        assert_eq!(embed(39).unwrap(), rows[39 * 32..]);
    }
}
