//! Undoing what a converter did to a tensor, as it is read.

#[derive(Debug, Clone, Copy, Default)]
pub struct Rewrite {
    /// Along the first axis.
    pub rows: Option<Shuffle>,
    /// Along the last axis.
    pub columns: Option<Shuffle>,
    /// For floats only.
    pub values: Option<fn(f32) -> f32>,
}

/// After the first `skip` places, each span is stored as `[major, minor, width]` and wanted as `[minor, major, width]`.
#[derive(Debug, Clone, Copy)]
pub struct Shuffle {
    pub skip: usize,
    pub major: usize,
    pub minor: usize,
    pub width: usize,
}

impl Shuffle {
    /// Whether an axis of this length is whole spans.
    pub fn fits(self, length: usize) -> bool {
        let span = self.major.saturating_mul(self.minor).saturating_mul(self.width);
        length > self.skip && (length - self.skip).is_multiple_of(span)
    }

    /// Where a place is stored, and how many places from there on are in order.
    pub fn stored(self, wanted: usize) -> (usize, usize) {
        let Self { skip, major, minor, width } = self;
        let Some(place) = wanted.checked_sub(skip) else { return (wanted, skip - wanted) };
        let run = place / width % (major * minor);
        let stored_run = run % major * minor + run / major;
        (wanted - run * width + stored_run * width, width - place % width)
    }

    /// Reorders whole rows of `length` places, in which one item stands for `unit` places.
    pub fn apply<T: Copy>(self, items: &[T], length: usize, unit: usize) -> Vec<T> {
        let order: Vec<usize> = (0..length).step_by(unit).map(|place| self.stored(place).0 / unit).collect();
        items.chunks(length / unit).flat_map(|row| order.iter().map(|&at| row[at])).collect()
    }
}
