//! Hidden states: the activations that pass between ops.

use std::{cell::OnceCell, ops::Range, rc::Rc};

use tailrace_mlx::{Array, Dtype};

use crate::{Batch, lora::AdapterRows};

/// A flat `[tokens, width]` block of activations, with no batch axis: the only shape that an op accepts.
///
/// It may be a range of the columns of a wider array, which tuned ops read in place.
#[derive(Debug, Clone)]
pub struct HiddenStates {
    array: Array,
    columns: Range<usize>,
    /// Which piece of a split this is, if any.
    piece: Option<(usize, Rc<Split>)>,
    /// Which rows use which LoRA adapter. An op hands its first input's on to its result.
    pub(crate) adapters: Option<Rc<AdapterRows>>,
}

/// For stock ops, all the pieces come from one node.
#[derive(Debug)]
struct Split {
    whole: HiddenStates,
    widths: Vec<usize>,
    pieces: OnceCell<Vec<Array>>,
}

impl HiddenStates {
    pub fn new(array: Array) -> Self {
        assert_eq!(array.rank(), 2, "activations must be flat [tokens, width], not {array:?}");
        Self { columns: 0..array.dim(1), array, piece: None, adapters: None }
    }

    /// Says that its rows are the batch's tokens, which a `linear` with adapters must know.
    pub fn of_batch(self, batch: &Batch<'_>) -> Self {
        assert_eq!(self.count(), batch.token_count(), "{self:?} has no row for each token");
        Self { adapters: Some(Rc::new(AdapterRows::of(&batch.sequences))), ..self }
    }

    /// The result of stock ops on the same rows.
    pub fn with_values(&self, array: Array) -> Self {
        assert_eq!(array.dim(0), self.count(), "{array:?} does not have the rows of {self:?}");
        Self { adapters: self.adapters.clone(), ..Self::new(array) }
    }

    pub fn count(&self) -> usize {
        self.array.dim(0)
    }

    pub fn width(&self) -> usize {
        self.columns.len()
    }

    pub fn dtype(&self) -> Dtype {
        self.array.dtype()
    }

    /// Consecutive blocks of columns, which must cover the whole width.
    pub fn split<const N: usize>(&self, widths: [usize; N]) -> [Self; N] {
        assert_eq!(widths.iter().sum::<usize>(), self.width(), "cannot split {self:?} into {widths:?}");
        let split = Rc::new(Split { whole: self.clone(), widths: widths.to_vec(), pieces: OnceCell::new() });
        std::array::from_fn(|index| {
            let start = self.columns.start + widths[..index].iter().sum::<usize>();
            Self {
                array: self.array.clone(),
                columns: start..start + widths[index],
                piece: Some((index, split.clone())),
                adapters: self.adapters.clone(),
            }
        })
    }

    /// The whole array that these columns lie in, and the first of them.
    pub fn backing(&self) -> (&Array, usize) {
        (&self.array, self.columns.start)
    }

    /// These columns alone, for stock ops.
    pub fn to_array(&self) -> Array {
        let Some((index, split)) = &self.piece else { return self.array.clone() };
        split.pieces.get_or_init(|| split.whole.to_array().pieces(1, &split.widths))[*index].clone()
    }
}
