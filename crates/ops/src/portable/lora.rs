//! LoRA adapters, each over its own rows.

use tailrace_mlx::Array;

use super::{arrays::indices, dense::matmul};
use crate::{Lora, LoraSpan};

/// `y` is the base model's result for `x`.
pub fn adapt(x: &Array, y: Array, used: &[(&Lora, &[usize])]) -> Array {
    match used {
        [] => y,
        [(lora, rows)] if rows.len() == x.dim(0) => adapt_all(x, y, lora),
        _ => {
            // Each row comes from the base model's results, or from those of its adapter, which follow them.
            let mut sources: Vec<usize> = (0..x.dim(0)).collect();
            for (source, &row) in (x.dim(0)..).zip(used.iter().flat_map(|(_, rows)| *rows)) {
                sources[row] = source;
            }
            let adapted = used.iter().map(|(lora, rows)| {
                let rows = indices(rows.iter().copied());
                adapt_all(&x.take(&rows, 0), y.take(&rows, 0), lora)
            });
            let all: Vec<Array> = std::iter::once(y.clone()).chain(adapted).collect();
            Array::concatenate(&all, 0).take(&indices(sources), 0)
        }
    }
}

fn adapt_all(x: &Array, y: Array, lora: &Lora) -> Array {
    let low = matmul(x, &lora.down);
    let expand = |span: &LoraSpan| match &span.up {
        Some(up) => low.slice(1, span.first_rank..span.first_rank + up.dim(0)).matmul(up),
        None => Array::zeros(&[x.dim(0), span.outputs.len()], y.dtype()),
    };
    let delta = Array::concatenate(&lora.spans.iter().map(expand).collect::<Vec<_>>(), 1);
    let y = lora.scale.iter().fold(y, |y, scale| y * scale) + delta;
    lora.bias.iter().fold(y, |y, bias| y + bias)
}
