//! The parts of `attend` that few models use, over batches that reach each of CUDA's kernels.

use std::rc::Rc;

use tailrace_mlx::{Dtype, catch, device::Device};
use tailrace_ops::{Attention, Batch, ImageMask, KvFormat, Projections, QueryScaling};

use crate::{
    attention::plain,
    harness::{Maker, compare, portable, read, text_position, token_count},
    pool::{Layout, Pool},
};

/// Each sequence's `(kv_len, new)`.
type Lengths = Vec<(usize, usize)>;

/// Outputs shrink as contexts grow, so each batch has contexts of one size, or the short ones would set the tolerance.
fn batches() -> [(&'static str, Lengths, Layout); 7] {
    let sharing: Vec<_> = (0..10).map(|index| (580 + 5 * index, 1)).collect();
    [
        ("a split decode", vec![(700, 1)], Layout::Scattered),
        ("chunks and decodes", vec![(0, 70), (30, 1), (90, 4), (70, 140)], Layout::Scattered),
        ("a split chunk", vec![(1215, 9)], Layout::Scattered),
        ("a shared prefix", [&sharing[..], &[(577, 30), (600, 20)]].concat(), Layout::Shared(9)),
        ("decodes on a shared prefix", sharing, Layout::Shared(9)),
        ("drafts", vec![(100, 4), (70, 1), (118, 4)], Layout::Scattered),
        ("decodes that fill a GPU", (0..70).map(|index| (10 + index, 1)).collect(), Layout::Consecutive),
    ]
}

/// On Hopper, heads of 64 take `wgmma`, and heads of 96 the kernel of other cards. f32 takes the plain one.
fn check(name: &str, feature: impl Fn(&Maker, Attention) -> Attention) {
    let kinds =
        [(Dtype::F32, 32, KvFormat::Float), (Dtype::Bf16, 64, KvFormat::Float), (Dtype::Bf16, 96, KvFormat::Affine8)];
    // The CPU has fewer paths, which the first kind and the first batches reach.
    let (kinds, batch_count) = if Device::best() == Device::Cuda { (&kinds[..], 7) } else { (&kinds[..1], 4) };
    for &(dtype, dim, format) in kinds {
        compare(&[dtype], |comparison| {
            for (batch, lengths, layout) in batches().into_iter().take(batch_count) {
                comparison.case(format!("{name}, heads of {dim}, {batch}"), |make| {
                    vec![attend(make, &feature(make, plain(make, 4, 2, dim)), format, &lengths, layout)]
                });
            }
        });
    }
}

/// Decodes and drafts may be a CUDA graph. A chunk may have two images, and every other sequence is short for LongRoPE.
fn attend(make: &Maker, spec: &Attention, format: KvFormat, lengths: &[(usize, usize)], layout: Layout) -> Vec<f32> {
    let (mut pool, sequences) = Pool::with_history(make, spec, format, lengths, layout);
    let count = token_count(lengths);
    let allow_cuda_graph = lengths.iter().all(|&(_, new)| new <= 4);
    let mut batch = Batch { allow_cuda_graph, ..Batch::new(&mut pool.cache) };
    for mut sequence in sequences {
        let is_short = sequence.id % 2 == 0 && spec.rope.as_ref().is_some_and(|it| it.short_frequencies.is_some());
        let position = |index| if is_short { [index as i32, -1, index as i32] } else { text_position(index) };
        batch.positions.extend((sequence.kv_len..sequence.end()).map(position));
        if sequence.rows.len() > 1 && spec.images != ImageMask::Causal {
            let middle = sequence.kv_len + sequence.rows.len() / 3;
            sequence.images = vec![sequence.kv_len + 1..middle, middle..sequence.end() - 1];
        }
        batch.sequences.push(sequence);
    }
    let [queries, keys, values] =
        [spec.heads, spec.kv_heads, spec.kv_heads].map(|heads| make.tokens(count, heads * spec.key_dim));
    let inputs = Projections { queries: &queries, keys: &keys, values: Some(&values), gate: None };
    read(&make.ops.step(&mut batch, |batch| make.ops.attend(inputs, spec, batch, 0)))
}

/// The sinks weigh as much as 1 to 1,400 entries do.
#[test]
fn sinks_and_long_rope() {
    check("sinks and LongRoPE", |make, spec| {
        let pairs = 3 * spec.key_dim / 8;
        let mut rope = make.ops.rope(&make.values(pairs, 0.1, 0.1), &vec![0; pairs], 0, false, 1.2);
        rope.short_frequencies = Some(make.array(&[pairs], 0.1, 0.1, Dtype::F32));
        rope.short_scale = 0.8;
        Attention { rope: Some(Rc::new(rope)), sinks: Some(make.ops.upload(&[0f32, 5.0, 7.5, 2.5], &[4])), ..spec }
    });
}

/// The longer chunks end among the sequences that share a prefix.
#[test]
fn chunks_and_an_offset_in_query_scaling() {
    for window in [24, 610] {
        check(&format!("chunks of {window}"), |_, spec| Attention {
            window: Some(window),
            chunked: true,
            query_scaling: Some(QueryScaling { beta: 0.3, period: 701, offset: 1 }),
            ..spec
        });
    }
}

#[test]
fn an_images_tokens_see_each_other() {
    for (images, window) in [(ImageMask::Ahead, None), (ImageMask::Ahead, Some(20)), (ImageMask::Whole, Some(20))] {
        check(&format!("{images:?} within {window:?}"), |_, spec| Attention { images, window, ..spec });
    }
}

#[test]
fn an_image_outside_its_chunk_is_refused() {
    let make = Maker::new(portable(Dtype::F32), Dtype::F32);
    let spec = Attention { images: ImageMask::Whole, ..plain(&make, 1, 1, 8) };
    for image in [9..12, 12..15] {
        let (mut pool, mut sequences) =
            Pool::with_history(&make, &spec, KvFormat::Float, &[(10, 4)], Layout::Consecutive);
        sequences[0].images.push(image);
        let x = &make.tokens(4, 8);
        let inputs = Projections { queries: x, keys: x, values: Some(x), gate: None };
        let attend = |batch: &mut Batch<'_>| make.ops.attend(inputs, &spec, batch, 0);
        let error = catch(|| make.step(&mut pool.cache, &sequences, text_position, attend)).unwrap_err();
        assert!(error.to_string().contains("past its chunk"), "{error}");
    }
}
