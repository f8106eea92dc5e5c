//! Copying rows out of and into the `[1, heads, rows, width]` arrays of the KV cache.

use std::ops::Range;

use tailrace_mlx::Array;

pub fn read(array: &Array, runs: &[Range<usize>]) -> Array {
    let shape = [1, array.dim(1), runs.iter().map(Range::len).sum(), array.dim(3)];
    let copy = |mut out: &mut [u8]| {
        for bytes in byte_ranges(array, runs) {
            let target = out.split_off_mut(..bytes.len()).expect("the copy has room for every run");
            target.copy_from_slice(&array.as_bytes()[bytes]);
        }
    };
    // SAFETY: the runs of all the heads fill it.
    unsafe { Array::filled_bytes(&shape, array.dtype(), copy) }
}

pub fn write(array: &mut Array, runs: &[Range<usize>], source: &Array) {
    let mut source = source.as_bytes();
    for bytes in byte_ranges(array, runs) {
        let rows = source.split_off(..bytes.len()).expect("the source has every run");
        array.as_bytes_mut()[bytes].copy_from_slice(rows);
    }
}

/// Of each run of each head.
fn byte_ranges(array: &Array, runs: &[Range<usize>]) -> Vec<Range<usize>> {
    let row_bytes = array.dim(3) * array.dtype().size();
    let firsts = (0..array.dim(1)).map(|head| head * array.dim(2));
    let of_head = |first| runs.iter().map(move |run| (first + run.start) * row_bytes..(first + run.end) * row_bytes);
    firsts.flat_map(of_head).collect()
}
