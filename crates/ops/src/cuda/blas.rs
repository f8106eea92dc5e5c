//! Dense matmuls of many tokens, by cuBLASLt.

use std::{cell::RefCell, collections::HashMap, ffi::c_void, ptr, rc::Rc};

use cudarc::{
    cublaslt::sys::{self as lt, cublasLtMatmulPreferenceAttributes_t::*},
    driver::sys::CUstream,
};
use tailrace_mlx::{Array, Dtype, raise};

use super::{
    layout::Rows,
    libraries::{BlasHandle, MatmulDesc, MatrixLayout, Preference, cublas},
    memory::address,
};

/// What NVIDIA recommends from Hopper on.
pub const WORKSPACE_BYTES: usize = 32 << 20;
/// Prompts come in every length, so the plans are forgotten now and then.
const MOST_PLANS: usize = 4096;

/// Of A, B, C and D.
const MIN_ALIGNMENTS: [lt::cublasLtMatmulPreferenceAttributes_t; 4] = [
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES,
    CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES,
];
/// `CUBLAS_OP_T`, which is in cuBLAS's header rather than cuBLASLt's.
const TRANSPOSE: i32 = 1;
/// MLX has no type for E4M3, so its arrays are bytes.
const FP8: Dtype = Dtype::U8;

/// `out = scale * x Wᵀ + residual`, with W contiguous. The residual is in the output's type, and may be absent.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub weights: u64,
    pub x: Rows,
    pub residual: Rows,
    pub out: Rows,
    pub scale: f32,
    pub tokens: usize,
    pub rows: usize,
    pub columns: usize,
    pub out_dtype: Dtype,
    /// Whether W and x are E4M3, rather than in the model's precision.
    pub is_fp8: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct Problem {
    /// Type, then height, width and pitch as column-major matrices, of A, B, C and D.
    layouts: [(Dtype, [usize; 3]); 4],
    alignments: [u32; 4],
}

struct Plan {
    operation: MatmulDesc,
    preference: Preference,
    layouts: [MatrixLayout; 4],
    heuristic: lt::cublasLtMatmulHeuristicResult_t,
}

pub struct Blas {
    handle: BlasHandle,
    dtype: Dtype,
    workspace: Array,
    plans: RefCell<HashMap<Problem, Rc<Plan>>>,
}

fn check(status: lt::cublasStatus_t) {
    if status != lt::cublasStatus_t::CUBLAS_STATUS_SUCCESS {
        raise(format!("cuBLASLt failed with {status:?}"));
    }
}

impl Blas {
    pub fn new(dtype: Dtype, workspace: Array) -> Self {
        let mut handle = ptr::null_mut();
        // SAFETY: the result goes to a local.
        check(unsafe { (cublas().cublasLtCreate)(&mut handle) });
        Self { handle, dtype, workspace, plans: RefCell::default() }
    }

    /// Returns what starts the matmul on the stream.
    ///
    /// # Safety
    /// Whenever that is called, the addresses must hold matrices of the given sizes, and this library must be alive.
    pub unsafe fn prepare(&self, gemm: Gemm, stream: CUstream) -> impl Fn() + 'static {
        let Gemm { weights, x, out, scale, tokens, rows, columns, out_dtype, .. } = gemm;
        let (added, beta) = if gemm.residual.data == 0 { (out, 0f32) } else { (gemm.residual, 1.0) };
        let operands = if gemm.is_fp8 { FP8 } else { self.dtype };
        let layouts = [
            (operands, [columns, rows, columns]),
            (operands, [columns, tokens, x.stride]),
            (out_dtype, [rows, tokens, added.stride]),
            (out_dtype, [rows, tokens, out.stride]),
        ];
        let alignments = [weights, x.data, added.data, out.data].map(|address| 1 << (address | 256).trailing_zeros());
        let mut plans = self.plans.borrow_mut();
        if plans.len() >= MOST_PLANS {
            plans.clear();
        }
        let plan = plans.entry(Problem { layouts, alignments }).or_insert_with_key(|it| Rc::new(self.plan(it))).clone();
        let handle = self.handle;
        let workspace = address(&self.workspace);
        move || {
            let [a, b, c, d] = plan.layouts;
            // SAFETY: the plan describes these matrices, and the caller vouches for their addresses.
            check(unsafe {
                (cublas().cublasLtMatmul)(
                    handle,
                    plan.operation,
                    ptr::from_ref(&scale).cast(),
                    weights as *const c_void,
                    a,
                    x.data as *const c_void,
                    b,
                    ptr::from_ref(&beta).cast(),
                    added.data as *const c_void,
                    c,
                    out.data as *mut c_void,
                    d,
                    &plan.heuristic.algo,
                    workspace as *mut c_void,
                    WORKSPACE_BYTES,
                    stream.cast(),
                )
            });
        }
    }

    fn plan(&self, problem: &Problem) -> Plan {
        let api = cublas();
        // SAFETY: zeros are null handles, and a valid heuristic result.
        let mut plan: Plan = unsafe { std::mem::zeroed() };
        let mut found = 0;
        // SAFETY: each attribute is given in its declared size, and the results go to the plan.
        unsafe {
            // Plain f32 sums, never TF32.
            let compute = lt::cublasComputeType_t::CUBLAS_COMPUTE_32F;
            check((api.cublasLtMatmulDescCreate)(&mut plan.operation, compute, data_type(Dtype::F32)));
            let of_a = lt::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_TRANSA;
            check((api.cublasLtMatmulDescSetAttribute)(plan.operation, of_a, ptr::from_ref(&TRANSPOSE).cast(), 4));
            if problem.layouts[0].0 == FP8 {
                // The sums then keep fewer bits, but still more than the rounded inputs have.
                let fast = lt::cublasLtMatmulDescAttributes_t::CUBLASLT_MATMUL_DESC_FAST_ACCUM;
                check((api.cublasLtMatmulDescSetAttribute)(plan.operation, fast, ptr::from_ref(&1i8).cast(), 1));
            }
            for (layout, &(dtype, [height, width, pitch])) in plan.layouts.iter_mut().zip(&problem.layouts) {
                check((api.cublasLtMatrixLayoutCreate)(
                    layout,
                    data_type(dtype),
                    height as u64,
                    width as u64,
                    pitch as i64,
                ));
            }
            check((api.cublasLtMatmulPreferenceCreate)(&mut plan.preference));
            let preference = plan.preference;
            let [a, b, c, d] = plan.layouts;
            let prefer = |attribute, value: &[u8]| {
                check((api.cublasLtMatmulPreferenceSetAttribute)(
                    preference,
                    attribute,
                    value.as_ptr().cast(),
                    value.len(),
                ));
            };
            prefer(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &WORKSPACE_BYTES.to_ne_bytes());
            let reduce_in_f32 = lt::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE as u32;
            prefer(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, &reduce_in_f32.to_ne_bytes());
            for (attribute, bytes) in MIN_ALIGNMENTS.into_iter().zip(problem.alignments) {
                prefer(attribute, &bytes.to_ne_bytes());
            }
            check((api.cublasLtMatmulAlgoGetHeuristic)(
                self.handle,
                plan.operation,
                a,
                b,
                c,
                d,
                preference,
                1,
                &mut plan.heuristic,
                &mut found,
            ));
        }
        if found == 0 {
            raise(format!("cuBLASLt has no matmul for {:?}", problem.layouts));
        }
        plan
    }
}

fn data_type(dtype: Dtype) -> lt::cudaDataType {
    match dtype {
        FP8 => lt::cudaDataType::CUDA_R_8F_E4M3,
        Dtype::F16 => lt::cudaDataType::CUDA_R_16F,
        Dtype::Bf16 => lt::cudaDataType::CUDA_R_16BF,
        _ => lt::cudaDataType::CUDA_R_32F,
    }
}

impl Drop for Plan {
    fn drop(&mut self) {
        // SAFETY: these are the plan's own, or null where making it failed, which the library refuses.
        unsafe {
            (cublas().cublasLtMatmulDescDestroy)(self.operation);
            (cublas().cublasLtMatmulPreferenceDestroy)(self.preference);
            for layout in self.layouts {
                (cublas().cublasLtMatrixLayoutDestroy)(layout);
            }
        }
    }
}

impl Drop for Blas {
    fn drop(&mut self) {
        // SAFETY: the back end has waited for its stream.
        unsafe { (cublas().cublasLtDestroy)(self.handle) };
    }
}
