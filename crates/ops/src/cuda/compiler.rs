//! Compiles the kernels in `cpp/cuda` with NVRTC, and keeps the results on disk.

use std::{
    ffi::{CString, c_char},
    fs,
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
    sync::LazyLock,
};

use cudarc::nvrtc::sys::{nvrtcProgram, nvrtcResult};

use super::libraries::nvrtc;

macro_rules! embedded {
    ($($name:literal),*) => { &[$(($name, include_str!(concat!("../../../../cpp/cuda/", $name)))),*] };
}

const SOURCES: &[(&str, &str)] = embedded![
    "affine_window.cuh",
    "attention.cuh",
    "attention_cacheless.cu",
    "attention_decode.cu",
    "attention_drafts.cu",
    "attention_hopper.cu",
    "attention_items.cuh",
    "attention_merge.cu",
    "attention_plain.cu",
    "attention_plan.cuh",
    "attention_prefill.cu",
    "attention_rope.cu",
    "attention_sparse.cu",
    "attention_tiles.cuh",
    "attention_token.cuh",
    "chunks.cuh",
    "common.cuh",
    "conv.cu",
    "copies.cu",
    "epilogue.cuh",
    "finish.cu",
    "finish_octets.cu",
    "formats.cuh",
    "fp8_inputs.cu",
    "fused_adapters.cuh",
    "fused_linear.cu",
    "fused_rows.cuh",
    "fused_streams.cuh",
    "fused_sums.cuh",
    "grouping.cu",
    "heads.cuh",
    "hopper_inputs.cu",
    "hopper_matmul.cu",
    "indexer.cu",
    "kv_cache.cuh",
    "kv_staging.cuh",
    "levels.cuh",
    "logprobs.cu",
    "lora.cuh",
    "lora_expand.cu",
    "lora_shrink.cu",
    "matmul.cuh",
    "matrix.cu",
    "matrix.cuh",
    "new_token.cuh",
    "norm.cu",
    "norm.cuh",
    "pointwise.cu",
    "pooling.cu",
    "rope.cuh",
    "routing.cu",
    "sample.cu",
    "scan.cu",
    "select.cuh",
    "selection.cuh",
    "selective_scan.cu",
    "shift_keys.cu",
    "softmax.cuh",
    "step.cuh",
    "tensor_cores.cuh",
    "tiled_matmul.cu",
    "unpack.cuh",
    "usual_heads.cuh",
    "warpgroups.cuh"
];

/// The machine code of a source file.
pub fn cubin(file: &str, options: &[String]) -> Result<Vec<u8>, String> {
    static TOOLCHAIN: LazyLock<u64> = LazyLock::new(|| {
        let mut major = 0;
        let mut minor = 0;
        // SAFETY: the results go to locals.
        unsafe { (nvrtc().nvrtcVersion)(&mut major, &mut minor) };
        hash((SOURCES, major, minor))
    });
    let path = cache_folder().map(|folder| folder.join(format!("{file}-{:016x}", hash((*TOOLCHAIN, options)))));
    if let Some(cubin) = path.as_deref().and_then(read_cached) {
        return Ok(cubin);
    }
    let Compiled { cubin, log } = compile(file, options)?;
    tracing::debug!(file, ?options, log, "compiled a kernel");
    if let Some(Err(error)) = path.map(|path| write_cached(&path, &cubin)) {
        tracing::debug!(%error, "cannot keep a compiled kernel for the next start");
    }
    Ok(cubin)
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn cache_folder() -> Option<PathBuf> {
    let configured = std::env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    Some(configured.or_else(|| Some(std::env::home_dir()?.join(".cache")))?.join("tailrace/cuda"))
}

/// A file ends with a checksum, so one that is damaged or still being written is simply compiled again.
fn read_cached(path: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(path).ok()?;
    let (cubin, checksum) = bytes.split_last_chunk()?;
    (hash(cubin) == u64::from_le_bytes(*checksum)).then(|| cubin.to_vec())
}

fn write_cached(path: &Path, cubin: &[u8]) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    fs::write(path, [cubin, &hash(cubin).to_le_bytes()].concat())
}

pub struct Compiled {
    pub cubin: Vec<u8>,
    pub log: String,
}

pub fn compile(file: &str, options: &[String]) -> Result<Compiled, String> {
    let terminated = |text: &str| CString::new(text).expect("kernel sources and options are plain text");
    let pointers = |texts: &[CString]| texts.iter().map(|text| text.as_ptr()).collect::<Vec<*const c_char>>();
    let (names, texts): (Vec<_>, Vec<_>) =
        SOURCES.iter().map(|(name, text)| (terminated(name), terminated(text))).unzip();
    let main = terminated(&format!("#include \"{file}\""));
    let flags = options.iter().map(|it| terminated(it)).collect::<Vec<_>>();
    let api = nvrtc();
    let mut program = std::ptr::null_mut();
    // SAFETY: the strings outlive the program, and each result is read into a buffer of the size that NVRTC gave.
    unsafe {
        let count = SOURCES.len() as i32;
        let texts = pointers(&texts);
        let names = pointers(&names);
        let mut status = (api.nvrtcCreateProgram)(
            &mut program,
            main.as_ptr(),
            c"main".as_ptr(),
            count,
            texts.as_ptr(),
            names.as_ptr(),
        );
        if status == nvrtcResult::NVRTC_SUCCESS {
            status = (api.nvrtcCompileProgram)(program, flags.len() as i32, pointers(&flags).as_ptr());
        }
        let read = |size: unsafe extern "C" fn(nvrtcProgram, *mut usize) -> nvrtcResult,
                    get: unsafe extern "C" fn(nvrtcProgram, *mut c_char) -> nvrtcResult| {
            let mut length = 0;
            size(program, &mut length);
            let mut bytes = vec![0u8; length];
            get(program, bytes.as_mut_ptr().cast());
            bytes
        };
        let log = read(api.nvrtcGetProgramLogSize, api.nvrtcGetProgramLog);
        let log = String::from_utf8_lossy(&log).trim_end_matches('\0').to_owned();
        let result = if status == nvrtcResult::NVRTC_SUCCESS {
            Ok(Compiled { cubin: read(api.nvrtcGetCUBINSize, api.nvrtcGetCUBIN), log })
        } else {
            Err(format!("cannot compile {file} with {options:?} ({status:?}): {log}"))
        };
        (api.nvrtcDestroyProgram)(&mut program);
        result
    }
}
