//! Choosing the device, and saying why it is not a GPU.

use std::sync::Once;

use anyhow::{Result, ensure};
use tailrace_mlx::device::{self, Device};
use tailrace_ops::NoGpu;

use crate::settings::DeviceChoice;

pub fn choose(choice: DeviceChoice) -> Result<Device> {
    let best = Device::best();
    if best != Device::Cpu {
        return Ok(if matches!(choice, DeviceChoice::Cpu) { Device::Cpu } else { best });
    }
    ensure!(!matches!(choice, DeviceChoice::Gpu), "--device gpu cannot be used: {}", NoGpu::diagnose());
    // The CUDA build allocates every array through the driver.
    ensure!(
        tailrace_mlx::catch(device::memory).is_ok(),
        "{}. This build of MLX needs its GPU even for --device cpu; one made with TAILRACE_MLX_BACKEND=cpu does not",
        NoGpu::diagnose()
    );
    if !matches!(choice, DeviceChoice::Cpu) {
        static WARNED: Once = Once::new();
        WARNED.call_once(|| match NoGpu::diagnose() {
            NoGpu::NoDriver if !cfg!(target_os = "macos") => {}
            reason => tracing::warn!("running on the CPU: {reason}"),
        });
    }
    Ok(Device::Cpu)
}
