//! Fusing elementwise ops into one kernel, with `mx::compile`.

use std::cell::Cell;

use cxx::UniquePtr;

use crate::{
    Array,
    array::to_list,
    bridge::{self, Traced},
    catch,
    device::Device,
};

thread_local! {
    static FUSES_EVERYWHERE: Cell<bool> = const { Cell::new(false) };
}

/// Applies `function`, which may use only elementwise ops. On Metal they become one node and one kernel.
///
/// Elsewhere they stay apart. MLX's CPU would run `g++` and load the result from the shared temporary folder.
///
/// `function` is traced once, and so cannot capture. A constant inside it keeps only seven digits.
pub fn fused<const N: usize>(inputs: [&Array; N], function: fn([&Array; N]) -> Array) -> Array {
    if Device::selected() != Device::Metal && !FUSES_EVERYWHERE.get() {
        return function(inputs);
    }
    let trace = move |tracers: &bridge::RawList| -> Result<UniquePtr<bridge::Raw>, String> {
        let tracers = || std::array::from_fn::<_, N, _>(|index| Array::wrap(bridge::item(tracers, index)));
        catch(|| function(tracers().each_ref()).0).map_err(|error| error.to_string())
    };
    // A trace fixes which inputs are broadcast, so it serves other shapes only if none is.
    let mut shapes = inputs.iter().map(|input| input.dims()).filter(|dims| !dims.is_empty());
    let is_shapeless = shapes.next().is_none_or(|first| shapes.all(|dims| dims == first));
    Array::wrap(bridge::compiled(&Traced(Box::new(trace)), function as usize, is_shapeless, &to_list(inputs)))
}

/// Runs `work` with Metal's fusion on whatever device, so that tests can check it. A CPU needs `g++` for that.
pub fn fusing<T>(work: impl FnOnce() -> T) -> T {
    let before = FUSES_EVERYWHERE.replace(true);
    let result = catch(work);
    FUSES_EVERYWHERE.set(before);
    result.unwrap_or_else(|error| crate::raise(error))
}
