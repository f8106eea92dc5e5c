//! How many threads to use, on processors whose cores differ.

use std::num::NonZeroUsize;

/// The cores that this process may use, less any efficiency cores: each parallel region waits for its slowest task.
pub fn default_threads() -> usize {
    let usable = std::thread::available_parallelism().map_or(1, NonZeroUsize::get);
    fast_cores().filter(|&count| count > 0).map_or(usable, |count| count.min(usable))
}

#[cfg(target_os = "linux")]
fn fast_cores() -> Option<usize> {
    // SAFETY: the set is plain bits, and its size is passed with it.
    let allowed = unsafe {
        let mut set = std::mem::zeroed();
        (libc::sched_getaffinity(0, size_of::<libc::cpu_set_t>(), &mut set) == 0).then_some(set)?
    };
    // SAFETY: the index is inside the set.
    let cores = (0..libc::CPU_SETSIZE as usize).filter(|&core| unsafe { libc::CPU_ISSET(core, &allowed) });
    count_fast(std::path::Path::new("/sys/devices/system/cpu"), cores)
}

/// Those with at least half the capacity of the fastest. None if the kernel does not rate them.
#[cfg(target_os = "linux")]
fn count_fast(folder: &std::path::Path, cores: impl Iterator<Item = usize>) -> Option<usize> {
    let capacity =
        |core| std::fs::read_to_string(folder.join(format!("cpu{core}/cpu_capacity"))).ok()?.trim().parse().ok();
    let capacities: Vec<usize> = cores.map(capacity).collect::<Option<_>>()?;
    let fastest = *capacities.iter().max()?;
    Some(capacities.iter().filter(|&&capacity| 2 * capacity >= fastest).count())
}

/// A level goes by its name, since the second is not always of efficiency cores.
#[cfg(target_os = "macos")]
fn fast_cores() -> Option<usize> {
    let number = |name: &str| Some(u32::from_ne_bytes(sysctl(name)?.try_into().ok()?) as usize);
    let fast = |level| match sysctl(&format!("hw.perflevel{level}.name"))?.starts_with(b"Efficiency") {
        true => Some(0),
        false => number(&format!("hw.perflevel{level}.logicalcpu")),
    };
    (0..number("hw.nperflevels")?).map(fast).sum()
}

#[cfg(target_os = "macos")]
fn sysctl(name: &str) -> Option<Vec<u8>> {
    let name = std::ffi::CString::new(name).ok()?;
    let mut value = [0u8; 64];
    let mut length = value.len();
    // SAFETY: the name is terminated, and the buffer's length is passed with it.
    let status =
        unsafe { libc::sysctlbyname(name.as_ptr(), value.as_mut_ptr().cast(), &mut length, std::ptr::null_mut(), 0) };
    (status == 0).then(|| value[..length].to_vec())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn efficiency_cores_count_only_where_there_are_no_others() {
        let folder = tempfile::tempdir().unwrap();
        for (core, capacity) in [414, 414, 414, 414, 731, 731, 1024].into_iter().enumerate() {
            let core = folder.path().join(format!("cpu{core}"));
            fs::create_dir(&core).unwrap();
            fs::write(core.join("cpu_capacity"), format!("{capacity}\n")).unwrap();
        }
        assert_eq!(count_fast(folder.path(), 0..7), Some(3));
        assert_eq!(count_fast(folder.path(), 0..4), Some(4));
        assert_eq!(count_fast(folder.path(), 5..8), None);
    }
}
