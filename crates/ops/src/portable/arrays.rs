//! Small arrays that several ops need.

use tailrace_mlx::Array;

pub fn indices(values: impl IntoIterator<Item = usize>) -> Array {
    let values: Vec<u32> = values.into_iter().map(|value| value as u32).collect();
    Array::from_slice(&values, &[values.len()])
}

pub fn index(value: u32) -> Array {
    Array::from_slice(&[value], &[])
}
