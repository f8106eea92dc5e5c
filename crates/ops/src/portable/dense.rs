//! Embeddings, norms and matmuls.

use tailrace_mlx::{Array, Dtype, device::Device};

use super::{
    activations::{activate, activate_gated, sigmoid_gated, silu_gated, soft_cap},
    arrays::{index, indices},
    block_scaled, lora,
    quantized::{dequantize, multiply},
};
use crate::{AroundNorm, Batch, Fused, HiddenStates, Linear, Matrix, Norm, Pointwise, Storage, Token};

pub fn embed(table: &Matrix, batch: &Batch<'_>) -> Array {
    let mut ids = indices(batch.tokens.iter().map(|token| if let Token::Id(id) = token { *id as usize } else { 0 }));
    if let Some(sampled) = batch.last_sampled.as_ref() {
        let sources = batch.tokens.iter().enumerate().map(|(at, token)| match token {
            Token::Id(_) => at,
            Token::Sampled(row) => batch.tokens.len() + row,
        });
        let known_then_sampled = Array::concatenate(&[ids, sampled.minimum(&index(table.rows() as u32 - 1))], 0);
        ids = known_then_sampled.take(&indices(sources), 0);
    }
    match &table.storage {
        Storage::Dense(array) => array.take(&ids, 0),
        Storage::Quantized(quantized) => dequantize(&quantized.map(|array| array.take(&ids, 0))),
        Storage::BlockScaled(blocks) => block_scaled::dequantize(&blocks.map(|array| array.take(&ids, 0))),
    }
}

pub fn norm(x: &HiddenStates, norm: &Norm, around: AroundNorm<'_>) -> Array {
    let gated = |x: Array, gate: Option<&HiddenStates>| gate.map_or(x.clone(), |gate| silu_gated(&x, &gate.to_array()));
    let mut y = gated(x.to_array(), around.gate_before);
    if norm.span < x.width() {
        y = y.reshape(&[x.count(), x.width() / norm.span, norm.span]);
    }
    let y = gated(normalize(&y, norm).reshape(&[x.count(), x.width()]), around.gate_after);
    let y = around.residual.map_or(y.clone(), |residual| residual.to_array() + y);
    y.scaled(around.scale.unwrap_or(1.0))
}

/// Over the last axis. A weight longer than that covers the axis before it too.
pub fn normalize(x: &Array, norm: &Norm) -> Array {
    let stock =
        |weight, bias| if norm.centered { x.layer_norm(weight, bias, norm.eps) } else { x.rms_norm(weight, norm.eps) };
    if norm.weight.size() == norm.span {
        return stock(Some(&norm.weight), norm.bias.as_ref());
    }
    let by_span = |vector: &Array| vector.reshape(&[x.dim(-2), norm.span]);
    let scaled = stock(None, None) * by_span(&norm.weight);
    norm.bias.as_ref().map_or(scaled.clone(), |bias| scaled + by_span(bias))
}

pub fn linear(x: &HiddenStates, linear: &Linear, fused: Fused<'_>) -> Array {
    let adapters = linear.lora.used(x);
    let x = fused.norm.map_or(x.to_array(), |norm| normalize(&x.to_array(), norm));
    let mut y = Array::concatenate(&linear.parts.iter().map(|part| matmul(&x, part)).collect::<Vec<_>>(), -1);
    if let Some(bias) = &linear.bias {
        y = y + bias;
    }
    y = lora::adapt(&x, y, &adapters);
    if fused.f32_output {
        y = y.cast(Dtype::F32);
    }
    if let Some(activation) = fused.activation {
        y = if fused.gated { activate_gated(&y, activation) } else { activate(&y, activation) };
    }
    if let Some(gate) = fused.gate {
        y = sigmoid_gated(&y, &gate.to_array());
    }
    let y = y.scaled(fused.scale);
    fused.residual.map_or(y.clone(), |residual| residual.to_array() + y)
}

pub fn pointwise(x: &Array, function: Pointwise<'_>) -> Array {
    match function {
        Pointwise::Multiply(factors) => x * factors.to_array().cast(x.dtype()),
        Pointwise::SoftCap(cap) => soft_cap(x, cap),
    }
}

pub fn linear_by_head(x: &HiddenStates, stack: &Matrix) -> Array {
    let count = x.count();
    let heads = stack.count();
    let inputs = stack.columns();
    let head_width = x.width() / heads;
    let x = heads_first(&x.to_array(), [1, heads, count, head_width]);
    let [mapped, passed] = x.split(-1, [inputs, head_width - inputs]);
    let y = matmul(&mapped, stack);
    flat(&if inputs < head_width { Array::concatenate(&[y, passed], -1) } else { y })
}

/// From an array that has the tokens first. One token in each sequence needs no transposition.
pub fn heads_first(x: &Array, [batch, heads, time, dim]: [usize; 4]) -> Array {
    if time == 1 {
        x.reshape(&[batch, heads, 1, dim])
    } else {
        x.reshape(&[batch, time, heads, dim]).transpose(&[0, 2, 1, 3])
    }
}

/// `[tokens, heads * dim]` from `[batch, heads, time, dim]`.
pub fn flat(x: &Array) -> Array {
    let shape = [x.dim(0) * x.dim(2), x.dim(1) * x.dim(3)];
    if x.dim(2) == 1 { x.reshape(&shape) } else { x.transpose(&[0, 2, 1, 3]).reshape(&shape) }
}

pub fn matmul(x: &Array, matrix: &Matrix) -> Array {
    match &matrix.storage {
        Storage::Dense(array) => x.matmul(transposed(matrix, array)),
        // On CUDA the stock matmul compiles for minutes whenever it meets a new number of rows, and refuses some
        // stacks.
        Storage::Quantized(quantized) if (x.dim(-2) > 1 || quantized.words.rank() > 2) && on_cuda() => {
            x.matmul(&swap_last_axes(&dequantize(quantized).cast(x.dtype())))
        }
        Storage::Quantized(quantized) => multiply(x, quantized, Array::quantized_matmul),
        Storage::BlockScaled(blocks) => block_scaled::multiply(x, blocks, None),
    }
}

pub fn on_cuda() -> bool {
    Device::selected() == Device::Cuda
}

pub fn transposed<'a>(matrix: &'a Matrix, array: &Array) -> &'a Array {
    matrix.transposed.get_or_init(|| swap_last_axes(array))
}

pub fn swap_last_axes(array: &Array) -> Array {
    array.transpose(if array.rank() == 2 { &[1, 0] } else { &[0, 2, 1] })
}
