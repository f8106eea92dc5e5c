//! The array handle.

use cxx::UniquePtr;

use crate::{
    Dtype, bridge,
    error::{checked, raise},
};

/// A shared handle to a lazily computed array. Cloning it copies no data and adds no node.
pub struct Array(pub(crate) UniquePtr<bridge::Raw>);

impl Array {
    pub fn shape(&self) -> Vec<usize> {
        bridge::shape(&self.0).iter().map(|&dim| dim as usize).collect()
    }

    /// The shape as MLX holds it, for hot paths that must not allocate.
    pub fn dims(&self) -> &[i32] {
        bridge::shape(&self.0)
    }

    pub fn rank(&self) -> usize {
        bridge::shape(&self.0).len()
    }

    /// The length of an axis. Negative axes count from the end.
    pub fn dim(&self, axis: i32) -> usize {
        bridge::shape(&self.0)[self.axis_index(axis)] as usize
    }

    /// The number of elements.
    pub fn size(&self) -> usize {
        bridge::shape(&self.0).iter().map(|&dim| dim as usize).product()
    }

    pub fn bytes(&self) -> usize {
        self.size() * self.dtype().size()
    }

    pub fn dtype(&self) -> Dtype {
        Dtype::from_code(bridge::dtype(&self.0))
    }

    /// Equal for clones of one handle, and unique among live arrays.
    pub fn id(&self) -> usize {
        bridge::id(&self.0)
    }

    /// Whether its values can be read without waiting.
    pub fn is_ready(&self) -> bool {
        checked(bridge::is_ready(&self.0))
    }

    /// Whether it has a buffer, though perhaps not yet its values, with the elements in row-major order.
    pub fn is_laid_out(&self) -> bool {
        bridge::is_scheduled(&self.0) && bridge::is_row_major(&self.0)
    }

    pub(crate) fn wrap(result: Result<UniquePtr<bridge::Raw>, cxx::Exception>) -> Self {
        Self(checked(result))
    }

    pub(crate) fn axis_index(&self, axis: i32) -> usize {
        (if axis < 0 { axis + self.rank() as i32 } else { axis }) as usize
    }
}

impl Clone for Array {
    fn clone(&self) -> Self {
        Self(bridge::share(&self.0))
    }
}

impl std::fmt::Debug for Array {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{:?}", self.dtype(), self.shape())
    }
}

pub(crate) fn to_int(value: usize) -> i32 {
    i32::try_from(value).unwrap_or_else(|_| raise(format!("{value} is too long for one axis of an array")))
}

pub(crate) fn to_ints(values: &[usize]) -> Vec<i32> {
    values.iter().copied().map(to_int).collect()
}

pub(crate) fn to_list<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> UniquePtr<bridge::RawList> {
    let mut list = bridge::new_list();
    for array in arrays {
        bridge::push(list.pin_mut(), &array.0);
    }
    list
}
