//! Each `Extension`, on the CPU against the portable form.

use std::rc::Rc;

use tailrace_mlx::Dtype;
use tailrace_ops::{Attention, ImageMask, KvFormat, Projections, QueryScaling};

use crate::{
    attention::plain,
    harness::{Maker, compare_on_cpu, token_count},
    pool::{Layout, Pool},
};

const DTYPES: [Dtype; 2] = [Dtype::F32, Dtype::Bf16];

#[test]
fn sinks_chunks_images_and_long_rope() {
    type Spec = fn(&Maker) -> Attention;
    let kinds: [(&str, Spec); 6] = [
        ("sinks", |make| Attention { sinks: Some(make.array(&[4], 2.0, 2.0, Dtype::F32)), ..plain(make, 4, 2, 32) }),
        ("chunks", |make| Attention { window: Some(24), chunked: true, ..plain(make, 4, 2, 32) }),
        ("images", |make| Attention { window: Some(20), images: ImageMask::Ahead, ..plain(make, 4, 2, 32) }),
        ("whole images", |make| Attention { window: Some(20), images: ImageMask::Whole, ..plain(make, 4, 2, 32) }),
        ("an offset", |make| Attention {
            query_scaling: Some(QueryScaling { beta: 0.5, period: 8, offset: 1 }),
            ..plain(make, 4, 2, 32)
        }),
        ("LongRoPE", |make| {
            let mut rope = make.ops.rope(&make.values(16, 0.1, 0.1), &[0; 16], 0, false, 1.2);
            rope.short_frequencies = Some(make.array(&[16], 0.1, 0.1, Dtype::F32));
            Attention { rope: Some(Rc::new(rope)), ..plain(make, 4, 2, 32) }
        }),
    ];
    let batches: [&[(usize, usize)]; 3] = [&[(700, 1)], &[(7, 1), (47, 1)], &[(0, 70), (30, 1), (90, 4), (70, 40)]];
    compare_on_cpu(&DTYPES, |comparison| {
        for ((name, spec), lengths) in kinds.into_iter().flat_map(|kind| batches.map(|batch| (kind, batch))) {
            comparison.case(format!("{name} over {lengths:?}"), |make| {
                let spec = spec(make);
                let (mut pool, mut sequences) =
                    Pool::with_history(make, &spec, KvFormat::Float, lengths, Layout::Scattered);
                for sequence in sequences.iter_mut().filter(|sequence| sequence.rows.len() > 1) {
                    sequence.images.push(sequence.kv_len + 1..sequence.end() - 1);
                }
                let [queries, keys, values] = [128, 64, 64].map(|width| make.tokens(token_count(lengths), width));
                let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: None };
                let position = |index: usize| [index as i32, if index < 40 { -1 } else { index as i32 }, index as i32];
                vec![make.step(&mut pool.cache, &sequences, position, |batch| make.ops.attend(inputs, &spec, batch, 0))]
            });
        }
    });
}
