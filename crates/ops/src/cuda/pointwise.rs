//! The ops that compute each value from a few others of its token: `pointwise` and `streams`.

use std::ffi::CStr;

use tailrace_mlx::Dtype;

use super::{device::Cuda, kernels::Module, launch::Launch, layout::Rows};
use crate::{HiddenStates, Pointwise, Streams};

/// The columns that a thread takes.
const EACH: usize = 4;

impl Cuda {
    pub(super) fn run_pointwise(&self, x: &HiddenStates, function: Pointwise<'_>) -> HiddenStates {
        let x = self.own_tokens(x);
        let out = self.output(x.count(), x.width(), x.dtype());
        let factors;
        let launch = match function {
            Pointwise::SoftCap(cap) => self.each_column(c"soft_cap", &x, &out).with(cap),
            Pointwise::Multiply(other) => {
                factors = self.own_tokens(other);
                let is_by_row = factors.width() == 1 && factors.dtype() == Dtype::F32;
                self.each_column(if is_by_row { c"multiply_rows" } else { c"multiply" }, &x, &out)
                    .with(Rows::of(&factors))
            }
        };
        // SAFETY: `out` has the shape and type of `x`, and `Ops::pointwise` has checked the factors against those.
        unsafe { self.launch(launch) };
        out
    }

    pub(super) fn run_streams(&self, x: &HiddenStates, function: Streams<'_>) -> HiddenStates {
        let x = self.own_tokens(x);
        let out_width = if let Streams::Mix { width, .. } = function { width } else { x.width() };
        let out = self.output(x.count(), out_width, x.dtype());
        let own_gates;
        let own_addend;
        let launch = match function {
            Streams::Mix { gates, width } => {
                own_gates = self.own_tokens(gates);
                self.each_column(c"mix_streams", &x, &out).with(Rows::of(&own_gates)).with_int(x.width() / width)
            }
            Streams::Add { gates, addend } => {
                own_gates = self.own_tokens(gates);
                own_addend = self.own_tokens(addend);
                let launch = self.each_column(c"add_to_streams", &x, &out).with(Rows::of(&own_gates));
                launch.with(Rows::of(&own_addend)).with_int(addend.width())
            }
        };
        // SAFETY: `Ops::streams` has checked that the inputs have the type and rows of `x`, and fit its streams.
        unsafe { self.launch(launch) };
        out
    }

    /// A kernel of `pointwise.cu`, with the arguments that they all start with.
    fn each_column(&self, name: &'static CStr, x: &HiddenStates, out: &HiddenStates) -> Launch {
        let module = Module::new("pointwise.cu").with("WIDE", (x.dtype() != self.dtype).into()).with("EACH", EACH);
        let launch = self.kernels.get(&module, name).over([out.count(), out.width().div_ceil(256 * EACH), 1], 256);
        launch.with(Rows::of(x)).with(Rows::of(out)).with_int(out.width())
    }
}
