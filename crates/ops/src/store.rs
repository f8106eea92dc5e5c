//! How each form keeps arrays: all that the KV cache needs of it.

use std::ops::Range;

use tailrace_mlx::{Array, Dtype};

use crate::{Rope, Storage};

pub(crate) trait Store {
    /// Whether the KV cache is reserved whole and written in place. If not, its arrays grow and are replaced.
    fn reserves_pool(&self) -> bool {
        true
    }

    /// Of activations, unless an op says f32.
    fn activation_dtype(&self) -> Dtype;

    /// An array in this back end's own memory.
    fn zeros(&self, shape: &[usize], dtype: Dtype) -> Array;

    /// Like [`Self::zeros`], but it may hold anything. On a CPU its pages are not resident until they are written.
    fn reserve(&self, shape: &[usize], dtype: Dtype) -> Array;

    /// The result of stock ops, evaluated, row-major and in this back end's own memory.
    fn adopt(&self, array: &Array) -> Array;

    /// Lets `fill` write disjoint byte ranges of arrays from `zeros`, after the ops so far and before later ones.
    ///
    /// # Safety
    /// As for [`crate::Ops::overwrite`].
    #[allow(unsafe_code)]
    unsafe fn overwrite(&self, regions: &[(&Array, Range<usize>)], fill: &mut dyn FnMut(Vec<&mut [u8]>));

    /// Starts copying arrays to the host as four-byte words, behind every op so far.
    fn download(&self, arrays: Vec<Array>) -> Box<dyn Download>;

    /// For each `[1, heads, rows, width]` array of the KV cache, a new one with the rows of `runs` one after another.
    fn read_rows(&self, arrays: &[&Array], runs: &[Range<usize>]) -> Vec<Array>;

    /// The reverse of [`Self::read_rows`], in place. The runs do not overlap, and `sources` are in this back end's memory.
    fn write_rows(&self, arrays: &mut [&mut Array], runs: &[Range<usize>], sources: &[Array]);

    /// Rotates keys from [`Self::read_rows`] by `shift` positions on every axis, without the rotation's `scale`.
    fn shift_keys(&self, keys: Storage, rope: &Rope, shift: i32) -> Storage;
}

/// Arrays on their way to the host.
pub trait Download {
    fn is_ready(&self) -> bool;

    /// Each array's bytes, as words.
    fn wait(self: Box<Self>) -> Vec<Vec<u32>>;

    /// Waits, and lends each array's bytes in turn, which may spare a copy.
    fn read(self: Box<Self>, visit: &mut dyn FnMut(&[u8])) {
        self.wait().iter().for_each(|words| visit(bytemuck::cast_slice(words)));
    }
}
