//! LoRA adapters, each over its own rows.

use tailrace_mlx::{Array, Dtype, device::Device};

use super::{
    arrays::indices,
    dense::{matmul, transposed},
};
use crate::Lora;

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

/// The same for the experts of `assignments`, each of which is for one of `count` `tokens`. Every adapter is computed
/// for all of them, and kept for its own.
pub fn adapt_gathered(
    x: &Array,
    y: Array,
    used: &[(&Lora, &[usize])],
    assignments: &Array,
    tokens: &Array,
    count: usize,
) -> Array {
    // MLX's CPU has this matmul in f32 alone.
    let dtype = if Device::selected() == Device::Cpu { Dtype::F32 } else { x.dtype() };
    let gathered = |x: &Array, stack: &Array| x.cast(dtype).gather_matmul(&stack.cast(dtype), assignments, false);
    used.iter().fold(y, |y, (lora, rows)| {
        let mut is_own = vec![0u8; count];
        rows.iter().for_each(|&row| is_own[row] = 1);
        let is_own = Array::from_slice(&is_own, &[count, 1, 1]).cast(Dtype::Bool).take(tokens, 0);
        let low = gathered(x, transposed(&lora.down, lora.down.arrays()[0]));
        is_own.select(&(&y + expand(&low, lora, gathered).cast(y.dtype())), &y)
    })
}

fn expand(low: &Array, lora: &Lora, matmul: impl Fn(&Array, &Array) -> Array) -> Array {
    let spans = lora.spans.iter().map(|span| match &span.up {
        Some(up) => matmul(&low.slice(-1, span.first_rank..span.first_rank + up.dim(-2)), up),
        None => Array::zeros(&[&low.shape()[..low.rank() - 1], &[span.outputs.len()]].concat(), low.dtype()),
    });
    Array::concatenate(&spans.collect::<Vec<_>>(), -1)
}

fn adapt_all(x: &Array, y: Array, lora: &Lora) -> Array {
    let delta = expand(&matmul(x, &lora.down), lora, Array::matmul);
    let y = lora.scale.iter().fold(y, |y, scale| y * scale) + delta;
    lora.bias.iter().fold(y, |y, bias| y + bias)
}
