//! Strided views of f32 activations.

use std::{marker::PhantomData, ops::Range};

/// `count` rows of `width` floats, whose starts are `stride` apart.
#[derive(Debug, Clone, Copy)]
pub struct Rows<'a> {
    data: &'a [f32],
    pub(crate) count: usize,
    pub(crate) width: usize,
    stride: usize,
}

impl<'a> Rows<'a> {
    pub fn new(data: &'a [f32], width: usize) -> Self {
        Self::strided(data, data.len().checked_div(width).unwrap_or(0), width, width)
    }

    pub fn strided(data: &'a [f32], count: usize, width: usize, stride: usize) -> Self {
        assert!(count == 0 || (count - 1) * stride + width <= data.len(), "the rows overrun their buffer");
        Self { data, count, width, stride }
    }

    pub fn columns(self, columns: Range<usize>) -> Self {
        assert!(columns.end <= self.width, "columns {columns:?} lie outside rows of {}", self.width);
        Self { data: self.data.get(columns.start..).unwrap_or_default(), width: columns.len(), ..self }
    }

    #[inline(always)]
    pub(crate) fn row(&self, index: usize) -> &'a [f32] {
        &self.data[index * self.stride..][..self.width]
    }
}

/// Rows to write, which parallel tasks divide among themselves.
pub(crate) struct RowsMut<'a> {
    start: *mut f32,
    pub count: usize,
    pub width: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [f32]>,
}

// SAFETY: the only way in is `part`, whose callers keep to separate parts.
unsafe impl Sync for RowsMut<'_> {}

impl<'a> RowsMut<'a> {
    pub fn new(data: &'a mut [f32], width: usize) -> Self {
        let count = data.len().checked_div(width).unwrap_or(0);
        assert_eq!(count * width, data.len(), "the output is not whole rows of {width}");
        Self { start: data.as_mut_ptr(), count, width, stride: width, borrow: PhantomData }
    }

    /// Takes `count` rows off the front of `free`.
    pub fn take(free: &mut &'a mut [f32], count: usize, width: usize) -> Self {
        Self::new(free.split_off_mut(..count * width).expect("the buffer was sized for every row"), width)
    }

    /// Takes the first `width` columns off every row.
    pub fn take_columns(&mut self, width: usize) -> Self {
        let taken = Self { width, ..*self };
        self.width = self.width.checked_sub(width).expect("the rows are wide enough");
        self.start = self.start.wrapping_add(width);
        taken
    }

    /// Cuts every row into `count` heads, and gives a view of the first `width` columns of each.
    pub fn heads(self, count: usize, width: usize) -> impl Iterator<Item = Self> {
        let step = self.width / count;
        assert!(width <= step);
        (0..count).map(move |head| Self { start: self.start.wrapping_add(head * step), width, ..self })
    }

    /// # Safety
    /// Nothing else may use these columns of this row while the slice lives.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [f32] {
        assert!(row < self.count && columns.start <= columns.end && columns.end <= self.width);
        // SAFETY: the part is inside the buffer, and the caller has it to itself.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(row * self.stride + columns.start), columns.len()) }
    }
}

/// `range` in consecutive pieces of `size`, of which the last may be shorter.
#[inline(always)]
pub(crate) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}

/// Piece `index` of `pieces(0..len, size)`.
#[inline(always)]
pub(crate) fn piece(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}
