//! Arrays in host memory: making them, reading them, and lending them to the CPU kernels as slices.

use std::{ops::Range, slice};

use crate::{Array, Dtype, Element, array::to_ints, bridge, error::checked, evaluate};

impl Array {
    pub fn from_slice<T: Element>(values: &[T], shape: &[usize]) -> Self {
        assert_eq!(values.len(), shape.iter().product::<usize>(), "wrong number of values for shape {shape:?}");
        // SAFETY: the copy writes every element and reads none.
        unsafe { Self::filled(shape, |elements| elements.copy_from_slice(values)) }
    }

    /// A constant that costs no graph node, and does not widen the floating-point array that it is combined with.
    pub fn scalar(value: f32, dtype: Dtype) -> Self {
        match dtype {
            Dtype::F16 => Self::from_slice(&[half::f16::from_f32(value)], &[]),
            Dtype::Bf16 => Self::from_slice(&[half::bf16::from_f32(value)], &[]),
            _ => Self::from_slice(&[value], &[]),
        }
    }

    /// A new array that `fill` writes in place, with no pass to clear it first.
    ///
    /// # Safety
    /// The elements start uninitialised. None may be read, by `fill` or through the array, until it has been written.
    pub unsafe fn filled<T: Element>(shape: &[usize], fill: impl FnOnce(&mut [T])) -> Self {
        // SAFETY: the contract is the same.
        unsafe { Self::filled_bytes(shape, T::DTYPE, |bytes| fill(cast_or_empty(bytes))) }
    }

    /// [`Self::filled`] for a type that is known only at run time.
    ///
    /// # Safety
    /// As for [`Self::filled`].
    pub unsafe fn filled_bytes(shape: &[usize], dtype: Dtype, fill: impl FnOnce(&mut [u8])) -> Self {
        // SAFETY: the contract is the same.
        let mut array = unsafe { Self::uninitialized(shape, dtype) };
        let bytes = array.as_bytes_mut();
        if cfg!(debug_assertions) {
            // NaN in every floating-point type, so that tests notice an element that was left unwritten.
            bytes.fill(0xFF);
        }
        fill(bytes);
        array
    }

    /// A new array that nothing has written, so that its pages need not be resident.
    ///
    /// # Safety
    /// No element may be used until it has been written, though it may be copied.
    pub unsafe fn uninitialized(shape: &[usize], dtype: Dtype) -> Self {
        Self::wrap(bridge::allocate(&to_ints(shape), dtype as u8))
    }

    /// The same values, computed and in row-major order.
    pub fn evaluated(&self) -> Self {
        let array = if self.is_laid_out() { self.clone() } else { self.contiguous() };
        if !array.is_ready() {
            evaluate([&array]);
        }
        array
    }

    /// Computes the values and copies them out, converted to `T`.
    pub fn to_vec<T: Element>(&self) -> Vec<T> {
        let mut array = self.cast(T::DTYPE).evaluated();
        if bridge::is_foreign(&array.0) {
            // The host cannot address lent device memory, so an identity op copies it into MLX's own.
            array = array.copied().evaluated();
        }
        array.as_slice().to_vec()
    }

    /// The elements of an evaluated, row-major array.
    pub fn as_slice<T: Element>(&self) -> &[T] {
        assert_eq!(self.dtype(), T::DTYPE, "{self:?} has another type");
        match self.size() {
            0 => &[],
            // SAFETY: the handle keeps the buffer, which holds this many elements, alive. Neither MLX nor
            // `as_mut_slice` writes to a buffer that another handle shares.
            size => unsafe { slice::from_raw_parts(self.host_address().cast(), size) },
        }
    }

    /// The elements of an evaluated, row-major array. Panics if a clone, a view or a queued op shares its buffer.
    pub fn as_mut_slice<T: Element>(&mut self) -> &mut [T] {
        assert_eq!(self.dtype(), T::DTYPE, "{self:?} has another type");
        cast_or_empty(self.as_bytes_mut())
    }

    /// [`Self::as_slice`] for a type that is known only at run time.
    pub fn as_bytes(&self) -> &[u8] {
        match self.bytes() {
            0 => &[],
            // SAFETY: as in `as_slice`.
            bytes => unsafe { slice::from_raw_parts(self.host_address(), bytes) },
        }
    }

    /// [`Self::as_mut_slice`] for a type that is known only at run time.
    pub fn as_bytes_mut(&mut self) -> &mut [u8] {
        if self.bytes() == 0 {
            return &mut [];
        }
        let start = self.host_address();
        assert!(bridge::is_unique(&self.0), "{self:?} cannot be written in place, because its buffer is shared");
        // SAFETY: this is the buffer's only handle, and it stays borrowed for as long as the slice lives.
        unsafe { slice::from_raw_parts_mut(start, self.bytes()) }
    }

    /// Where the host finds the first element. It waits for the values, which must be in row-major order.
    fn host_address(&self) -> *mut u8 {
        // MLX would free a lent buffer as it moved the values to the host.
        assert!(self.is_laid_out() && !bridge::is_foreign(&self.0), "{self:?} is not laid out in host memory");
        checked(bridge::host_address(&self.0))
    }
}

/// Lets `fill` write byte ranges of evaluated arrays in place, even of arrays whose buffers are shared.
///
/// # Safety
/// Until this returns, nothing else may use those buffers: no slice of them may be alive, no queued op may read them,
/// and `fill` may reach them only through its argument.
pub unsafe fn write_regions(regions: &[(&Array, Range<usize>)], fill: impl FnOnce(Vec<&mut [u8]>)) {
    let spans: Vec<_> = regions
        .iter()
        .map(|(array, range)| {
            assert!(range.start <= range.end && range.end <= array.bytes(), "bytes {range:?} are outside {array:?}");
            (array.host_address().wrapping_add(range.start), range.len())
        })
        .collect();
    let mut ordered = spans.clone();
    ordered.sort_unstable();
    assert!(ordered.windows(2).all(|pair| pair[0].0.wrapping_add(pair[0].1) <= pair[1].0), "regions overlap");
    // SAFETY: the spans lie inside live buffers and do not overlap, and the caller rules out any other use.
    let buffer =
        |(start, bytes)| if bytes == 0 { &mut [][..] } else { unsafe { slice::from_raw_parts_mut(start, bytes) } };
    fill(spans.into_iter().map(buffer).collect());
}

/// An empty slice of bytes is not aligned for wider types.
fn cast_or_empty<T: Element>(bytes: &mut [u8]) -> &mut [T] {
    if bytes.is_empty() { &mut [] } else { bytemuck::cast_slice_mut(bytes) }
}

#[cfg(test)]
mod tests {
    use crate::{Array, catch};

    #[test]
    fn only_the_sole_handle_of_a_buffer_can_write_it() {
        let mut array = Array::from_slice(&[1u32, 2, 3, 4], &[4]);
        let sharers: [fn(&Array) -> Array; 3] = [Array::clone, |it| it.slice(0, 1..3).evaluated(), Array::abs];
        for share in sharers {
            let mut array = Array::from_slice(&[1f32, 2.0, 3.0, 4.0], &[4]);
            let _sharer = share(&array);
            let error = catch(|| array.as_mut_slice::<f32>().fill(0.0)).unwrap_err();
            assert_eq!(error.to_string(), "f32[4] cannot be written in place, because its buffer is shared");
        }
        drop(array.clone());
        array.as_mut_slice::<u32>()[1] = 9;
        assert_eq!(array.to_vec::<u32>(), [1, 9, 3, 4]);
    }
}
