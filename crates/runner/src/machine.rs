//! How much of the machine's memory to take when no limit is set.

use anyhow::{Context, Result};
use sysinfo::{MemoryRefreshKind, ProcessRefreshKind, ProcessesToUpdate, RefreshKind, System};
use tailrace_mlx::device::Device;

use crate::memory::CUDA_CONTEXT_BYTES;

pub fn default_limit(device: Device) -> Result<usize> {
    let Some(mut usable) = tailrace_mlx::catch(|| device.usable_memory())? else {
        return Ok(host_memory()? / 4 * 3);
    };
    if device == Device::Cuda {
        // CUDA counts the page cache as used, and a download has just filled it.
        if tailrace_ops::gpu_is_integrated() {
            usable = system()?.available_memory() as usize;
        }
        // The context has been made by now, so it is no part of what is free.
        usable += CUDA_CONTEXT_BYTES;
    }
    Ok(usable / 10 * 9)
}

/// The machine's, or less if a container, a systemd unit or a Slurm job is held to less.
fn host_memory() -> Result<usize> {
    let mut system = system()?;
    let id = sysinfo::Pid::from_u32(std::process::id());
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[id]), false, ProcessRefreshKind::nothing());
    let own_group = system.process(id).and_then(|process| process.cgroup_limits());
    // A group whose own files cannot be read is still inside its container.
    let limits = own_group.or_else(|| system.cgroup_limits());
    Ok(limits.map_or(system.total_memory(), |limits| limits.total_memory) as usize)
}

fn system() -> Result<System> {
    let memory = RefreshKind::nothing().with_memory(MemoryRefreshKind::nothing().with_ram());
    System::new_with_specifics(memory).context("cannot read the machine's memory; set --memory-limit")
}
