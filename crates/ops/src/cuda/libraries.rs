//! NVRTC and cuBLASLt, opened by their versioned names so that we get the copies that MLX has loaded.
//!
//! The types are cudarc's. Its own loader tries `libnvrtc.so` first, which may belong to an older toolkit on the host.

use std::{
    ffi::{c_char, c_int, c_void},
    sync::LazyLock,
};

use cudarc::{cublaslt::sys as lt, nvrtc::sys as rtc};
use libloading::Library;
use tailrace_mlx::raise;

/// Declares a struct with the named functions of a cudarc `sys` module, and a getter that opens the library once.
macro_rules! library {
    ($name:ident, $getter:ident, $files:expr, $sys:ident, $status:ty, $(fn $function:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct $name {
            $(pub $function: unsafe extern "C" fn($($argument),*) -> $status,)*
            _library: Library,
        }

        // Each signature must be the one that cudarc generated from NVIDIA's headers.
        $(const _: unsafe fn($($argument),*) -> $status = $sys::$function;)*

        pub fn $getter() -> &'static $name {
            static OPENED: LazyLock<Result<$name, String>> = LazyLock::new(|| {
                // SAFETY: MLX has loaded and initialised these libraries already.
                let library = $files.iter().find_map(|file| unsafe { Library::new(*file) }.ok());
                let library = library.ok_or_else(|| format!("cannot open {}", $files[0]))?;
                let missing = |function| format!("{} has no {function}", $files[0]);
                Ok($name {
                    // SAFETY: the signatures are checked above.
                    $($function: *unsafe { library.get(stringify!($function)) }.map_err(|_| missing(stringify!($function)))?,)*
                    _library: library,
                })
            });
            OPENED.as_ref().unwrap_or_else(|error| raise(error))
        }
    };
}

type Strings = *const *const c_char;

library! {
    Nvrtc, nvrtc, ["libnvrtc.so.13", "libnvrtc.so.12"], rtc, rtc::nvrtcResult,
    fn nvrtcVersion(*mut c_int, *mut c_int);
    fn nvrtcCreateProgram(*mut rtc::nvrtcProgram, *const c_char, *const c_char, c_int, Strings, Strings);
    fn nvrtcCompileProgram(rtc::nvrtcProgram, c_int, Strings);
    fn nvrtcGetProgramLogSize(rtc::nvrtcProgram, *mut usize);
    fn nvrtcGetProgramLog(rtc::nvrtcProgram, *mut c_char);
    fn nvrtcGetCUBINSize(rtc::nvrtcProgram, *mut usize);
    fn nvrtcGetCUBIN(rtc::nvrtcProgram, *mut c_char);
    fn nvrtcDestroyProgram(*mut rtc::nvrtcProgram);
}

pub type BlasHandle = lt::cublasLtHandle_t;
pub type MatmulDesc = lt::cublasLtMatmulDesc_t;
pub type MatrixLayout = lt::cublasLtMatrixLayout_t;
pub type Preference = lt::cublasLtMatmulPreference_t;
type Input = *const c_void;

library! {
    CublasLt, cublas, ["libcublasLt.so.13", "libcublasLt.so.12"], lt, lt::cublasStatus_t,
    fn cublasLtCreate(*mut BlasHandle);
    fn cublasLtDestroy(BlasHandle);
    fn cublasLtMatmulDescCreate(*mut MatmulDesc, lt::cublasComputeType_t, lt::cudaDataType);
    fn cublasLtMatmulDescSetAttribute(MatmulDesc, lt::cublasLtMatmulDescAttributes_t, Input, usize);
    fn cublasLtMatmulDescDestroy(MatmulDesc);
    fn cublasLtMatrixLayoutCreate(*mut MatrixLayout, lt::cudaDataType, u64, u64, i64);
    fn cublasLtMatrixLayoutDestroy(MatrixLayout);
    fn cublasLtMatmulPreferenceCreate(*mut Preference);
    fn cublasLtMatmulPreferenceSetAttribute(Preference, lt::cublasLtMatmulPreferenceAttributes_t, Input, usize);
    fn cublasLtMatmulPreferenceDestroy(Preference);
    fn cublasLtMatmulAlgoGetHeuristic(
        BlasHandle, MatmulDesc, MatrixLayout, MatrixLayout, MatrixLayout, MatrixLayout, Preference, c_int,
        *mut lt::cublasLtMatmulHeuristicResult_t, *mut c_int
    );
    fn cublasLtMatmul(
        BlasHandle, MatmulDesc, Input, Input, MatrixLayout, Input, MatrixLayout, Input, Input, MatrixLayout,
        *mut c_void, MatrixLayout, *const lt::cublasLtMatmulAlgo_t, *mut c_void, usize, lt::cudaStream_t
    );
}
