//! Gets the pinned MLX and compiles `cpp/` against it.
//!
//! Two packages run this script. `tailrace-mlx` does the work. The `tailrace` binary only records where the library
//! is, because a dependency's linker arguments never reach a binary.

#[path = "build/package.rs"]
mod package;

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Command},
};

use package::{MLX_VERSION, Package};

const SOURCES: [&str; 5] = ["array.cpp", "cuda_interop.cpp", "device.cpp", "memory.cpp", "ops.cpp"];

fn main() {
    let done = if env!("CARGO_PKG_NAME") == "tailrace" { record_search_paths() } else { build_bridge() };
    if let Err(message) = done {
        eprintln!("error: {message}");
        process::exit(1);
    }
}

fn record_search_paths() -> Result<(), String> {
    // Only this package may say so: for the other, the path would be missing, which Cargo takes as always changed.
    println!("cargo::rerun-if-changed=build.rs");
    let installed = env::var("DEP_MLX_LIB").map_err(|_| "tailrace-mlx did not say where MLX is")?;
    if !on_macos() {
        // So that LD_LIBRARY_PATH comes first, by which the wheel's launcher chooses CUDA.
        println!("cargo::rustc-link-arg=-Wl,--enable-new-dtags");
    }
    // An archive or a wheel carries its own copy beside the binary.
    let origin = if on_macos() { "@executable_path" } else { "$ORIGIN" };
    println!("cargo::rustc-link-arg=-Wl,-rpath,{origin}/../lib/mlx/lib");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{installed}");
    Ok(())
}

fn build_bridge() -> Result<(), String> {
    let mlx = match setting("TAILRACE_MLX_DIR") {
        Some(folder) => check_installed(Path::new(&folder))?,
        None => install(package::choose(setting("TAILRACE_MLX_BACKEND").as_deref(), on_macos(), cuda_driver())?)?,
    };
    println!("cargo::rerun-if-changed={}", mlx.join("include/mlx/version.h").display());
    println!("cargo::rerun-if-changed=src/bridge.rs");
    for source in SOURCES.iter().chain(&["bridge.h"]) {
        println!("cargo::rerun-if-changed=../../cpp/{source}");
    }
    // One translation unit, since most of the time goes on MLX's headers.
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let unit = out.join("all.cpp");
    fs::write(&unit, SOURCES.map(|source| format!("#include \"{source}\"\n")).concat())
        .map_err(|error| format!("{}: {error}", unit.display()))?;
    cxx_build::bridge("src/bridge.rs")
        .file(unit)
        .include("../../cpp")
        .flag("-isystem")
        .flag(mlx.join("include"))
        .std("c++20")
        .try_compile("tailrace-bridge")
        .map_err(|error| format!("cannot compile cpp/: install a C++20 compiler, or name one in CXX. {error}"))?;

    // Cargo shows tests only the libraries that lie under target/, so reach this one through a link there.
    let link = out.join("mlx-lib");
    let _ = fs::remove_file(&link);
    std::os::unix::fs::symlink(mlx.join("lib"), &link).map_err(|error| format!("{}: {error}", link.display()))?;
    println!("cargo::rustc-link-search=native={}", link.display());
    println!("cargo::rustc-link-lib=dylib=mlx");
    println!("cargo::metadata=lib={}", mlx.join("lib").display());
    Ok(())
}

fn check_installed(folder: &Path) -> Result<PathBuf, String> {
    let header = fs::read_to_string(folder.join("include/mlx/version.h")).map_err(|_| {
        format!("TAILRACE_MLX_DIR must hold MLX's lib/ and include/, and {} does not", folder.display())
    })?;
    let part = |name| header.lines().find_map(|line| line.strip_prefix(&format!("#define MLX_VERSION_{name} ")));
    let version = ["MAJOR", "MINOR", "PATCH"].map(|name| part(name).unwrap_or("?")).join(".");
    if version != MLX_VERSION {
        return Err(format!("TAILRACE_MLX_DIR holds MLX {version}; install {MLX_VERSION} there, or unset it"));
    }
    folder.canonicalize().map_err(|error| format!("{}: {error}", folder.display()))
}

/// The CUDA version of the driver, if this machine has an NVIDIA GPU and will run the binary.
#[allow(unsafe_code)]
fn cuda_driver() -> Option<i32> {
    // Some images have the driver's library and no GPU. WSL2 shows a GPU of any make as /dev/dxg.
    let has_gpu = ["/proc/driver/nvidia/version", "/dev/nvidiactl", "/dev/dxg"].iter().any(|it| Path::new(it).exists());
    if !has_gpu || env::var_os("TARGET") != env::var_os("HOST") {
        return None;
    }
    let mut version = 0;
    // SAFETY: this is the signature in cuda.h, and the call needs no initialisation.
    unsafe {
        let driver = libloading::Library::new("libcuda.so.1").ok()?;
        let get = driver.get::<unsafe extern "C" fn(*mut i32) -> i32>("cuDriverGetVersion").ok()?;
        (get(&mut version) == 0).then_some(version)
    }
}

/// Installs outside target/, so that a binary from `cargo install` outlives its build folder.
fn install(package: &Package) -> Result<PathBuf, String> {
    let data = setting("XDG_DATA_HOME").or_else(|| Some(env::var("HOME").ok()? + "/.local/share"));
    let data = data.ok_or("set HOME or XDG_DATA_HOME, so that MLX has somewhere to be installed")?;
    let platform = setting("TAILRACE_MLX_PLATFORM");
    let suffix = platform.as_ref().map_or(String::new(), |platform| format!("-{platform}"));
    let site = Path::new(&data).join(format!("tailrace/{}-{MLX_VERSION}{suffix}", package.name));
    if !site.exists() {
        // Renamed into place, so that an interrupted or concurrent build never leaves half an installation.
        let staging = site.with_file_name(format!("staging-{}", process::id()));
        let installed =
            download_and_unpack(package, platform.as_deref(), &staging).and_then(|unpacked| {
                match fs::rename(unpacked, &site) {
                    Err(error) if !site.exists() => Err(format!("cannot create {}: {error}", site.display())),
                    _ => Ok(()),
                }
            });
        let _ = fs::remove_dir_all(&staging);
        installed?;
    }
    Ok(site.join("mlx"))
}

fn download_and_unpack(package: &Package, platform: Option<&str>, staging: &Path) -> Result<PathBuf, String> {
    let hashes: String = package.hashes.iter().map(|hash| format!(" --hash=sha256:{hash}")).collect();
    let pinned = format!("{}=={MLX_VERSION}{hashes}\n", package.name);
    let unwritable = |error| format!("cannot write {}: {error}; set XDG_DATA_HOME elsewhere", staging.display());
    fs::create_dir_all(staging).and_then(|()| fs::write(staging.join("pinned.txt"), pinned)).map_err(unwritable)?;
    pip(
        staging,
        platform,
        &["download", "--no-deps", "--require-hashes", "--requirement", "pinned.txt", "--dest", "."],
    )?;

    let mut names = fs::read_dir(staging).map_err(unwritable)?.flatten().map(|entry| entry.file_name());
    let checked = names.find(|name| name.to_string_lossy().ends_with(".whl")).ok_or("pip downloaded no wheel")?;
    // With its dependencies this time: the CUDA build needs NVIDIA's libraries beside it.
    let arguments = ["install", "--no-compile", "--target", "site", &checked.to_string_lossy()];
    pip(staging, platform, &[&arguments, package.companions].concat())?;
    Ok(staging.join("site"))
}

fn pip(folder: &Path, platform: Option<&str>, arguments: &[&str]) -> Result<(), String> {
    let python = setting("PYTHON").unwrap_or_else(|| "python3".into());
    let mut command = Command::new(&python);
    command.current_dir(folder).args(["-m", "pip"]).args(arguments).args(["--quiet", "--only-binary=:all:"]);
    // The packages ask for Python 3.10 and Xcode has 3.9, but no Python ever loads them.
    command.arg("--ignore-requires-python").args(platform.map(|platform| format!("--platform={platform}")));
    let problem = match command.output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
        Err(error) => error.to_string(),
    };
    Err(format!(
        "`{python} -m pip {}` could not get MLX {MLX_VERSION}:\n{problem}\n\
         It takes Python with pip (name it in PYTHON), on macOS 14 or later or on Linux with glibc 2.35 \
         or later. To use an MLX that is already installed, set TAILRACE_MLX_DIR to the folder with its lib/ and include/.",
        arguments[0]
    ))
}

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn on_macos() -> bool {
    env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "macos")
}
