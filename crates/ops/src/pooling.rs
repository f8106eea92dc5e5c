//! Reducing each text's rows to one vector, on the way to the host.

use std::iter;

use tailrace_mlx::Dtype;

use crate::{HiddenStates, Ops};

impl Ops {
    /// A row of f32s for each run of consecutive rows: their sum, with a weight for each row, or else the largest of each
    /// column. It waits for the device.
    pub fn pool(&self, x: &HiddenStates, lengths: &[usize], weights: Option<&[f32]>) -> Vec<f32> {
        assert_eq!(x.dtype(), self.activation_dtype(), "pool: cannot take {x:?}");
        assert!(!lengths.contains(&0) && lengths.iter().sum::<usize>() == x.count(), "pool: runs must tile the rows");
        assert!(weights.is_none_or(|weights| weights.len() == x.count()), "pool: each row needs a weight");
        let ends = lengths.iter().scan(0, |end, &length| {
            *end += length as u32;
            Some(*end)
        });
        self.backend.pool(x, &iter::once(0).chain(ends).collect::<Vec<_>>(), weights)
    }
}

/// For a device that shares the host's memory.
pub(crate) fn on_host(x: &HiddenStates, bounds: &[u32], weights: Option<&[f32]>) -> Vec<f32> {
    let values: Vec<f32> = x.to_array().cast(Dtype::F32).to_vec();
    let mut out = vec![if weights.is_some() { 0.0 } else { f32::NAN }; (bounds.len() - 1) * x.width()];
    for (pooled, run) in out.chunks_mut(x.width()).zip(bounds.windows(2)) {
        for row in run[0] as usize..run[1] as usize {
            let pairs = pooled.iter_mut().zip(&values[row * x.width()..]);
            match weights.map(|weights| weights[row]) {
                Some(weight) => pairs.for_each(|(sum, value)| *sum += weight * value),
                None => pairs.for_each(|(largest, value)| *largest = largest.max(*value)),
            }
        }
    }
    out
}
