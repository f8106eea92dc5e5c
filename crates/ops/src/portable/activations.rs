//! Activations and gates, each of which is one kernel on Metal.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use tailrace_mlx::{Array, fused};

use crate::Activation;

pub fn activate(x: &Array, activation: Activation) -> Array {
    match activation {
        Activation::Silu => fused([x], |[x]| silu(x)),
        Activation::Gelu => fused([x], |[x]| gelu(x)),
        Activation::GeluTanh => fused([x], |[x]| gelu_tanh(x)),
        Activation::SquaredRelu => fused([x], |[x]| squared_relu(x)),
        Activation::ClampedSwiglu { alpha, limit } => {
            fused([x, &x.constant(alpha), &x.constant(limit)], |[x, alpha, limit]| capped_swish(x, alpha, limit))
        }
    }
}

/// The first half of the last axis gates the second.
pub fn activate_gated(gate_up: &Array, activation: Activation) -> Array {
    let [gate, up] = gate_up.split(-1, [gate_up.dim(-1) / 2; 2]);
    match activation {
        Activation::Silu => silu_gated(&up, &gate),
        Activation::Gelu => fused([&gate, &up], |[gate, up]| gelu(gate) * up),
        Activation::GeluTanh => fused([&gate, &up], |[gate, up]| gelu_tanh(gate) * up),
        Activation::SquaredRelu => fused([&gate, &up], |[gate, up]| squared_relu(gate) * up),
        Activation::ClampedSwiglu { alpha, limit } => {
            let bounds = [alpha, -limit, limit].map(|value| up.constant(value));
            fused([&gate, &up, &bounds[0], &bounds[1], &bounds[2]], |[gate, up, alpha, low, high]| {
                capped_swish(gate, alpha, high) * (up.minimum(high).maximum(low) + up.constant(1.0))
            })
        }
    }
}

pub fn silu_gated(x: &Array, gate: &Array) -> Array {
    fused([x, gate], |[x, gate]| silu(gate) * x)
}

/// The result has the type of `x`.
pub fn sigmoid_gated(x: &Array, gate: &Array) -> Array {
    fused([x, gate], |[x, gate]| gate.sigmoid().cast(x.dtype()) * x)
}

pub fn soft_cap(x: &Array, cap: f32) -> Array {
    fused([x, &x.constant(cap.recip()), &x.constant(cap)], |[x, inverse, cap]| (x * inverse).tanh() * cap)
}

pub fn softplus(x: &Array) -> Array {
    x.log_add_exp(&x.constant(0.0))
}

pub fn silu(x: &Array) -> Array {
    x * x.sigmoid()
}

fn gelu(x: &Array) -> Array {
    x.scaled(0.5) * (x.scaled(FRAC_1_SQRT_2).erf() + x.constant(1.0))
}

/// 0.5 (1 + tanh u) is sigmoid 2u, which takes fewer ops.
fn gelu_tanh(x: &Array) -> Array {
    x * (x + (x * x * x).scaled(0.044_715)).scaled(2.0 * FRAC_2_PI.sqrt()).sigmoid()
}

fn squared_relu(x: &Array) -> Array {
    x * x.maximum(&x.constant(0.0))
}

fn capped_swish(x: &Array, alpha: &Array, limit: &Array) -> Array {
    let capped = x.minimum(limit);
    (&capped * alpha).sigmoid() * capped
}
