//! Several residual streams.

use tailrace_mlx::Array;

use crate::{HiddenStates, Streams};

pub fn streams(x: &HiddenStates, function: Streams<'_>) -> Array {
    let count = x.count();
    match function {
        Streams::Mix { gates, width } => {
            let gated = x.to_array() * gates.to_array().sigmoid();
            gated.reshape(&[count, x.width() / width, width]).sum(1).reshape(&[count, width])
        }
        Streams::Add { gates, addend } => {
            let weights = gates.to_array().sigmoid().scaled(2.0).reshape(&[count, gates.width(), 1]);
            let addends = weights * addend.to_array().reshape(&[count, 1, addend.width()]);
            x.to_array() + addends.reshape(&[count, x.width()])
        }
    }
}
