//! The functions of `cpp/`. Each one that can throw returns `Result`: cxx aborts on any other exception.

pub(crate) use ffi::*;

/// Keeps memory alive while MLX uses it. MLX may drop it on any thread.
pub(crate) struct Owner(#[expect(dead_code, reason = "held only to be dropped")] pub Box<dyn Send>);

/// Builds the graph of a function for `mx::compile`.
pub(crate) struct Traced(pub Box<dyn Fn(&RawList) -> Traces>);
type Traces = Result<cxx::UniquePtr<Raw>, String>;

impl Traced {
    fn trace(&self, inputs: &RawList) -> Traces {
        self.0(inputs)
    }
}

#[cxx::bridge(namespace = "tailrace")]
#[allow(clippy::too_many_arguments, reason = "they follow MLX's signatures")]
mod ffi {
    enum Unary {
        Abs,
        Cos,
        Erf,
        Exp,
        Log,
        Negative,
        Sigmoid,
        Sin,
        Tanh,
    }

    enum Binary {
        Add,
        Subtract,
        Multiply,
        Divide,
        Maximum,
        Minimum,
        LogAddExp,
        Less,
        LessEqual,
        BitwiseAnd,
        BitwiseXor,
        RightShift,
        Matmul,
    }

    enum AlongAxis {
        Sum,
        Max,
        ArgMax,
        LogSumExp,
        Softmax,
        CumSum,
        Sort,
        ArgSort,
    }

    struct Node {
        id: usize,
        name: String,
        inputs: Vec<usize>,
    }

    struct Memory {
        active: usize,
        pooled: usize,
        peak: usize,
    }

    extern "Rust" {
        type Owner;
        type Traced;
        fn trace(self: &Traced, inputs: &RawList) -> Result<UniquePtr<Raw>>;
    }

    unsafe extern "C++" {
        include!("bridge.h");

        type Raw;
        type RawList;
        fn new_list() -> UniquePtr<RawList>;
        fn push(list: Pin<&mut RawList>, array: &Raw);
        fn item(list: &RawList, index: usize) -> Result<UniquePtr<Raw>>;

        // array.cpp
        fn share(array: &Raw) -> UniquePtr<Raw>;
        fn shape(array: &Raw) -> &[i32];
        fn dtype(array: &Raw) -> u8;
        fn id(array: &Raw) -> usize;
        fn is_scheduled(array: &Raw) -> bool;
        fn is_ready(array: &Raw) -> Result<bool>;
        fn is_row_major(array: &Raw) -> bool;
        fn is_foreign(array: &Raw) -> bool;
        fn is_unique(array: &Raw) -> bool;
        fn allocate(shape: &[i32], dtype: u8) -> Result<UniquePtr<Raw>>;
        fn host_address(array: &Raw) -> Result<*mut u8>;
        fn evaluate(arrays: &RawList, wait: bool) -> Result<()>;
        fn pending_nodes(arrays: &RawList) -> Result<Vec<Node>>;
        fn compiled(function: &Traced, id: usize, shapeless: bool, inputs: &RawList) -> Result<UniquePtr<Raw>>;
        fn fail_when_evaluated(array: &Raw) -> Result<UniquePtr<Raw>>;
        fn fail_on_stream(array: &Raw) -> Result<UniquePtr<Raw>>;

        // ops.cpp
        fn unary(op: Unary, a: &Raw) -> Result<UniquePtr<Raw>>;
        fn binary(op: Binary, a: &Raw, b: &Raw) -> Result<UniquePtr<Raw>>;
        fn along_axis(op: AlongAxis, a: &Raw, axis: i32) -> Result<UniquePtr<Raw>>;
        fn zeros(shape: &[i32], dtype: u8) -> Result<UniquePtr<Raw>>;
        fn count_to(end: i32) -> Result<UniquePtr<Raw>>;
        fn cast(a: &Raw, dtype: u8) -> Result<UniquePtr<Raw>>;
        fn contiguous(a: &Raw) -> Result<UniquePtr<Raw>>;
        fn reshape(a: &Raw, shape: &[i32]) -> Result<UniquePtr<Raw>>;
        fn transpose(a: &Raw, axes: &[i32]) -> Result<UniquePtr<Raw>>;
        fn slice(a: &Raw, start: &[i32], stop: &[i32]) -> Result<UniquePtr<Raw>>;
        fn split(a: &Raw, cuts: &[i32], axis: i32) -> Result<UniquePtr<RawList>>;
        fn slice_update(a: &Raw, update: &Raw, start: &[i32], stop: &[i32]) -> Result<UniquePtr<Raw>>;
        fn concatenate(arrays: &RawList, axis: i32) -> Result<UniquePtr<Raw>>;
        fn select(condition: &Raw, yes: &Raw, no: &Raw) -> Result<UniquePtr<Raw>>;
        fn take(a: &Raw, indices: &Raw, axis: i32) -> Result<UniquePtr<Raw>>;
        fn take_along(a: &Raw, indices: &Raw, axis: i32) -> Result<UniquePtr<Raw>>;
        fn put_along(a: &Raw, indices: &Raw, values: &Raw, axis: i32) -> Result<UniquePtr<Raw>>;
        fn add_along(a: &Raw, indices: &Raw, values: &Raw, axis: i32) -> Result<UniquePtr<Raw>>;
        fn arg_partition(a: &Raw, kth: i32) -> Result<UniquePtr<Raw>>;
        fn depthwise_conv(a: &Raw, weight: &Raw) -> Result<UniquePtr<Raw>>;
        fn gather_matmul(a: &Raw, b: &Raw, indices: &Raw, sorted: bool) -> Result<UniquePtr<Raw>>;
        fn quantize(a: &Raw, group: i32, bits: i32) -> Result<UniquePtr<RawList>>;
        fn dequantize(quantized: &RawList, group: i32, bits: i32) -> Result<UniquePtr<Raw>>;
        fn quantized_matmul(a: &Raw, quantized: &RawList, group: i32, bits: i32) -> Result<UniquePtr<Raw>>;
        fn gather_quantized_matmul(
            a: &Raw,
            quantized: &RawList,
            group: i32,
            bits: i32,
            indices: &Raw,
            sorted: bool,
        ) -> Result<UniquePtr<Raw>>;
        fn normalize(a: &Raw, centered: bool, weight_and_bias: &RawList, eps: f32) -> Result<UniquePtr<Raw>>;
        fn rope(a: &Raw, periods: &Raw, interleaved: bool, offsets: &Raw) -> Result<UniquePtr<Raw>>;
        fn attention(
            q: &Raw,
            k: &Raw,
            v: &Raw,
            scale: f32,
            causal: bool,
            window: i32,
            mask: &RawList,
            sinks: &RawList,
        ) -> Result<UniquePtr<Raw>>;
        fn is_fused_attention(a: &Raw) -> bool;
        fn gated_delta(inputs: &RawList) -> Result<UniquePtr<RawList>>;

        // device.cpp
        fn version() -> String;
        fn has_gpu() -> Result<bool>;
        fn use_device(gpu: bool) -> Result<()>;
        fn uses_gpu() -> bool;
        fn gpu_name() -> Result<String>;
        fn gpu_memory() -> Result<usize>;
        fn compute_capability_major() -> Result<usize>;
        fn synchronize() -> Result<()>;

        // memory.cpp
        fn memory() -> Result<Memory>;
        fn reset_peak_memory() -> Result<()>;
        fn limit_memory(total: usize, pool: usize) -> Result<()>;
        fn wire_memory(bytes: usize) -> Result<()>;
        fn clear_pool() -> Result<()>;

        // cuda_interop.cpp
        fn cuda_stream() -> Result<usize>;
        unsafe fn cuda_address(array: &Raw) -> u64;
        unsafe fn cuda_wrap(address: u64, shape: &[i32], dtype: u8, owner: Box<Owner>) -> Result<UniquePtr<Raw>>;
    }
}
