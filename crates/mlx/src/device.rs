//! The device that stock ops run on, and MLX's memory there.

use std::sync::OnceLock;

use crate::{bridge, error::checked};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Device {
    Cpu,
    Cuda,
    Metal,
}

/// Bytes of device memory.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Memory {
    /// In live arrays.
    pub active: usize,
    /// Freed, but kept for reuse.
    pub pooled: usize,
    /// The most that was ever active.
    pub peak: usize,
}

impl Device {
    /// The GPU, if the loaded library was built for one and finds it.
    pub fn best() -> Self {
        Self::gpu_if(bridge::has_gpu().unwrap_or(false))
    }

    /// Where ops go now.
    pub fn selected() -> Self {
        Self::gpu_if(bridge::uses_gpu())
    }

    fn gpu_if(gpu: bool) -> Self {
        match (gpu, cfg!(target_os = "macos")) {
            (false, _) => Self::Cpu,
            (true, false) => Self::Cuda,
            (true, true) => Self::Metal,
        }
    }

    /// Sends later ops to this device.
    pub fn select(self) {
        checked(bridge::use_device(self != Self::Cpu));
    }

    pub fn name(self) -> String {
        match self {
            Self::Cpu => "CPU".into(),
            Self::Cuda | Self::Metal => checked(bridge::gpu_name()),
        }
    }

    /// Whether it is an NVIDIA GPU from before compute capability 8.0, which has no bf16 instructions.
    pub fn lacks_bf16(self) -> bool {
        // Asked once, at start: a later call to the driver from another thread could break a stream capture.
        static MAJOR: OnceLock<usize> = OnceLock::new();
        self == Self::Cuda && (1..8).contains(MAJOR.get_or_init(|| checked(bridge::compute_capability_major())))
    }

    /// How many bytes a GPU can give this process. The CPU's share is the operating system's to say.
    pub fn usable_memory(self) -> Option<usize> {
        (self != Self::Cpu).then(|| checked(bridge::gpu_memory()))
    }
}

/// The version of the library that was loaded.
pub fn mlx_version() -> String {
    bridge::version()
}

/// Waits for everything that was queued on this thread's stream.
pub fn synchronize() {
    checked(bridge::synchronize());
}

pub fn memory() -> Memory {
    let bridge::Memory { active, pooled, peak } = checked(bridge::memory());
    Memory { active, pooled, peak }
}

pub fn reset_peak_memory() {
    checked(bridge::reset_peak_memory());
}

/// Once `total` bytes are in use, evaluation waits for queued work to free its buffers. At most `pool` freed bytes are
/// kept for reuse.
pub fn limit_memory(total: usize, pool: usize) {
    checked(bridge::limit_memory(total, pool));
}

/// Asks Metal to keep this many bytes resident. Other devices ignore it.
pub fn wire_memory(bytes: usize) {
    checked(bridge::wire_memory(bytes));
}

/// Returns freed buffers to the system.
pub fn clear_pool() {
    checked(bridge::clear_pool());
}
