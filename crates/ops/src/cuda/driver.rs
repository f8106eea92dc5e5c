//! What NVIDIA's driver says of the machine. It is opened here, so that MLX's CPU build can ask it too.

use std::{
    ffi::{CStr, c_char, c_int, c_uint},
    ptr,
    sync::LazyLock,
};

use cudarc::driver::sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_INTEGRATED;
use libloading::os::unix::{Library, Symbol};

/// MLX needs driver 550, which is CUDA 12.4.
const OLDEST_DRIVER: c_int = 12040;

/// Why MLX finds no GPU.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum NoGpu {
    NoDriver,
    /// With the driver's own words.
    DriverFailed(String),
    /// As 12040 for CUDA 12.4.
    DriverTooOld(c_int),
    /// The loaded MLX is built for the CPU or for another major version of CUDA than this one, which would work.
    WrongPackage {
        loaded: Option<c_int>,
        wanted: c_int,
    },
    Unknown,
}

impl NoGpu {
    pub fn diagnose() -> Self {
        let Some(version) = driver_version() else { return Self::NoDriver };
        if version < OLDEST_DRIVER {
            return Self::DriverTooOld(version);
        }
        if let Some(failure) = start_driver() {
            return Self::DriverFailed(failure);
        }
        let wanted = (version / 1000).min(13);
        match cuda_of_mlx() {
            Some(loaded) if loaded <= wanted => Self::Unknown,
            loaded => Self::WrongPackage { loaded, wanted },
        }
    }
}

impl std::fmt::Display for NoGpu {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::NoDriver if cfg!(target_os = "macos") => write!(formatter, "MLX finds no Metal device"),
            Self::NoDriver => write!(
                formatter,
                "NVIDIA's driver (libcuda.so.1) cannot be loaded; install it, or start the container with --gpus all"
            ),
            Self::DriverFailed(failure) => {
                write!(formatter, "NVIDIA's driver says: {failure}")?;
                let visible = std::env::var("CUDA_VISIBLE_DEVICES");
                visible.iter().try_for_each(|devices| write!(formatter, "; CUDA_VISIBLE_DEVICES is {devices:?}"))
            }
            Self::DriverTooOld(version) => write!(
                formatter,
                "NVIDIA's driver supports CUDA {}.{}, and MLX needs 12.4; install driver 550 or later",
                version / 1000,
                version % 1000 / 10
            ),
            Self::WrongPackage { loaded, wanted } => write!(
                formatter,
                "NVIDIA's driver takes MLX's CUDA {wanted} build, but its {} build is loaded; install the wheel with the \
                 extra [cuda{wanted}], or build with TAILRACE_MLX_BACKEND=cuda{wanted}",
                loaded.map_or("CPU".into(), |major| format!("CUDA {major}"))
            ),
            Self::Unknown => write!(formatter, "NVIDIA's driver starts and suits MLX's build, but MLX finds no device"),
        }
    }
}

/// Whether the CUDA device that MLX has started shares the machine's memory, as on DGX Spark.
pub fn gpu_is_integrated() -> bool {
    let mut value = 0;
    // SAFETY: this is the signature in cuda.h, and the result goes to a local. MLX uses the first device.
    unsafe {
        function::<unsafe extern "C" fn(*mut c_int, c_uint, c_int) -> c_int>("cuDeviceGetAttribute")
            .is_some_and(|get| get(&mut value, CU_DEVICE_ATTRIBUTE_INTEGRATED as c_uint, 0) == 0 && value != 0)
    }
}

/// Statuses are taken as plain integers, since a newer driver may give one that cudarc's enum lacks.
///
/// # Safety
/// `F` must be the function's type.
unsafe fn function<F>(name: &str) -> Option<Symbol<F>> {
    // SAFETY: loading the driver starts nothing, and it is never unloaded.
    static DRIVER: LazyLock<Option<Library>> = LazyLock::new(|| unsafe { Library::new("libcuda.so.1") }.ok());
    // SAFETY: the caller vouches for the type.
    unsafe { DRIVER.as_ref()?.get(name) }.ok()
}

fn driver_version() -> Option<c_int> {
    let mut version = 0;
    // SAFETY: this is the signature in cuda.h, and the result goes to a local.
    let status = unsafe { function::<unsafe extern "C" fn(*mut c_int) -> c_int>("cuDriverGetVersion")?(&mut version) };
    (status == 0).then_some(version)
}

/// Returns the failure, if there is one.
fn start_driver() -> Option<String> {
    let mut text = ptr::null();
    // SAFETY: these are the signatures in cuda.h, and the text is static or null.
    unsafe {
        let status = Some(function::<unsafe extern "C" fn(c_uint) -> c_int>("cuInit")?(0)).filter(|&it| it != 0)?;
        function::<unsafe extern "C" fn(c_int, *mut *const c_char) -> c_int>("cuGetErrorString")?(status, &mut text);
        let text = if text.is_null() { c"an unknown error" } else { CStr::from_ptr(text) };
        Some(format!("{} ({status})", text.to_string_lossy()))
    }
}

/// The major version of the NVRTC that came with MLX. Its CPU build has none.
fn cuda_of_mlx() -> Option<c_int> {
    let mut major = 0;
    let mut minor = 0;
    // SAFETY: this is the signature in nvrtc.h, and the results go to locals.
    unsafe {
        let version: Symbol<unsafe extern "C" fn(*mut c_int, *mut c_int) -> c_int> =
            Library::this().get("nvrtcVersion").ok()?;
        (version(&mut major, &mut minor) == 0).then_some(major)
    }
}
