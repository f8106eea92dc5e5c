//! Adapters, as the slices that the kernels take.

use tailrace_kernels::{self as kernels, Floats};

use super::views;
use crate::{Lora, LoraSpan};

pub fn views<'a>(used: &[(&'a Lora, &'a [usize])]) -> Vec<kernels::Lora<'a, 'a>> {
    used.iter().map(|&(lora, tokens)| view(lora, tokens)).collect()
}

fn view<'a>(lora: &'a Lora, tokens: &'a [usize]) -> kernels::Lora<'a, 'a> {
    let span = |span: &'a LoraSpan| kernels::LoraSpan {
        outputs: span.outputs.clone(),
        first_rank: span.first_rank,
        up: span.up.as_ref().map_or(Floats::F32(&[]), views::floats),
    };
    kernels::Lora {
        tokens,
        down: views::matrix(&lora.down),
        spans: lora.spans.iter().map(span).collect(),
        scale: views::vector(&lora.scale),
        bias: views::vector(&lora.bias),
    }
}
