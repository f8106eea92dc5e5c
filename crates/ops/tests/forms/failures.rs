//! Faults that must come back as errors.

use tailrace_mlx::{Array, Dtype, catch};
use tailrace_ops::{Batch, Token};

use crate::harness::{Maker, both_forms, no_cache, portable, read, sequences};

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
        let mut cache = no_cache(&make.ops);
        let mut embed = |id| {
            let mut batch = Batch {
                sequences: sequences(&[(0, 1)]),
                tokens: vec![Token::Id(id)],
                positions: vec![[0; 3]],
                allow_cuda_graph: true,
                ..Batch::new(&mut cache)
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
