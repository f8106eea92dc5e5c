//! Several residual streams, side by side in one [`HiddenStates`].

use crate::{HiddenStates, Ops};

/// What `streams` does.
#[derive(Debug, Clone, Copy)]
pub enum Streams<'a> {
    /// Sums the streams, which are `width` wide, with each value times the sigmoid of its own gate.
    Mix { gates: &'a HiddenStates, width: usize },
    /// Adds `addend` to each stream, times twice the sigmoid of that stream's one gate.
    Add { gates: &'a HiddenStates, addend: &'a HiddenStates },
}

impl Ops {
    pub fn streams(&self, x: &HiddenStates, function: Streams<'_>) -> HiddenStates {
        let (gates, addend) = match function {
            Streams::Mix { gates, width } => {
                assert!(x.width().is_multiple_of(width), "streams: {x:?} is not whole streams of {width}");
                self.expect("streams", x, gates.count(), gates.width());
                (gates, None)
            }
            Streams::Add { gates, addend } => {
                self.expect("streams", x, addend.count(), gates.width() * addend.width());
                (gates, Some(addend))
            }
        };
        let inputs = [Some(x), Some(gates), addend];
        inputs.iter().flatten().for_each(|input| self.expect("streams", input, x.count(), input.width()));
        self.run("streams", &inputs, || self.backend.streams(x, function))
    }
}
