//! Matmuls whose tokens have adapters.

use tailrace_kernels::{self as kernels, Floats};

use super::{output, views};
use crate::{Lora, LoraSpan};

pub fn linear(cpu: &kernels::Cpu, spec: &kernels::Linear, used: &[(&Lora, &[usize])], out: &mut [f32]) {
    let Some(last_span) = used.first().and_then(|(lora, _)| lora.spans.last()) else { return cpu.linear(spec, out) };
    let count = used.iter().map(|(_, tokens)| tokens.len()).sum();
    // SAFETY: the kernel writes every element, and reads only what it has written.
    unsafe { output(count, last_span.outputs.end, |room| cpu.linear_with_lora(spec, &views(used), room, out)) };
}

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
