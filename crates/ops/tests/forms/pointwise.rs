use tailrace_ops::{Pointwise, Streams};

use crate::harness::{DTYPES, compare, read};

/// Tokens and width. The last is several blocks wide on CUDA.
const SHAPES: [[usize; 2]; 3] = [[1, 1], [5, 37], [2, 1100]];

#[test]
fn pointwise_functions_of_activations_and_of_logits() {
    compare(&DTYPES, |comparison| {
        for ([count, width], are_logits) in SHAPES.into_iter().flat_map(|shape| [(shape, false), (shape, true)]) {
            comparison.case(format!("{count}x{width}, logits {are_logits}"), |make| {
                let [x, factors] = [(); 2]
                    .map(|()| if are_logits { make.logits(count, width, 9.0) } else { make.tokens(count, width) });
                let [_, by_row] = make.logits(count, 3, 2.0).split([2, 1]);
                [Pointwise::Multiply(&factors), Pointwise::Multiply(&by_row), Pointwise::SoftCap(0.7)]
                    .map(|function| read(&make.ops.pointwise(&x, function)))
                    .into()
            });
        }
    });
}

#[test]
fn residual_streams() {
    compare(&DTYPES, |comparison| {
        for ([count, width], streams) in SHAPES.into_iter().flat_map(|shape| [(shape, 1), (shape, 5)]) {
            comparison.case(format!("{count} tokens in {streams} streams of {width}"), |make| {
                let [x, value_gates, stream_gates, addend] =
                    [streams * width, streams * width, streams, width].map(|width| make.tokens(count, width));
                [Streams::Mix { gates: &value_gates, width }, Streams::Add { gates: &stream_gates, addend: &addend }]
                    .map(|function| read(&make.ops.streams(&x, function)))
                    .into()
            });
        }
    });
}
