//! Gets the pinned MLX and compiles `cpp/` against it.
//!
//! Two packages run this script. `tailrace-mlx` does the work. The `tailrace` binary only records where the library
//! is, because a dependency's linker arguments never reach a binary.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::{self, Command},
};

const MLX_VERSION: &str = "0.32.5";
const SOURCES: [&str; 5] = ["array.cpp", "cuda_interop.cpp", "device.cpp", "memory.cpp", "ops.cpp"];

/// One of Apple's packages, with the SHA-256 of its wheel for each platform.
struct Wheel {
    backend: &'static str,
    package: &'static str,
    hashes: &'static [&'static str],
}

const WHEELS: [Wheel; 3] = [
    Wheel {
        backend: "cpu",
        package: "mlx-cpu",
        hashes: &[
            "4fb802611c867df9f2b5a6b4d7bf233c7732c550ec40e93838da256f111e41e3",
            "60477f5f7228010d39e01185cd45f7e8a461f44d5073ed6bb4fadc79f3da176a",
        ],
    },
    Wheel {
        backend: "cuda",
        package: "mlx-cuda-13",
        hashes: &[
            "bee138baea9d55c2afe262b628f474240bd21e4fd579dd0557b9d18fb5ce13d4",
            "6956798fc22abb3136acf1ee9cc89a84460637dcd32807550cc17fd1c06bf4e3",
        ],
    },
    Wheel {
        backend: "metal",
        package: "mlx-metal",
        hashes: &[
            "c662c3543b9c5da2cbe121269cdf099d14447a48dac2d4d3e96965df3629c787",
            "4d1803083d1d04092ebb0fdbc1e204bbc6c4c1ddce3732a2409b33ff3b04e26c",
            "b63657c86bcdce634536717b2415464da7b944ef09134cb96e90b3dc8ad043eb",
        ],
    },
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let done = if env!("CARGO_PKG_NAME") == "tailrace" { record_search_paths() } else { build_bridge() };
    if let Err(message) = done {
        eprintln!("error: {message}");
        process::exit(1);
    }
}

fn record_search_paths() -> Result<(), String> {
    let installed = env::var("DEP_MLX_LIB").map_err(|_| "tailrace-mlx did not say where MLX is")?;
    // A release archive carries its own copy beside the binary.
    let origin = if on_macos() { "@executable_path" } else { "$ORIGIN" };
    println!("cargo::rustc-link-arg=-Wl,-rpath,{origin}/../lib/mlx/lib");
    println!("cargo::rustc-link-arg=-Wl,-rpath,{installed}");
    Ok(())
}

fn build_bridge() -> Result<(), String> {
    let mlx = match setting("TAILRACE_MLX_DIR") {
        Some(folder) => check_installed(Path::new(&folder))?,
        None => install(choose_wheel()?)?,
    };
    println!("cargo::rerun-if-changed={}", mlx.join("include/mlx/version.h").display());
    println!("cargo::rerun-if-changed=src/bridge.rs");
    for source in SOURCES.iter().chain(&["bridge.h"]) {
        println!("cargo::rerun-if-changed=../../cpp/{source}");
    }
    cxx_build::bridge("src/bridge.rs")
        .files(SOURCES.map(|source| format!("../../cpp/{source}")))
        .include("../../cpp")
        .flag("-isystem")
        .flag(mlx.join("include"))
        .std("c++20")
        .try_compile("tailrace-bridge")
        .map_err(|error| format!("cannot compile cpp/: install a C++20 compiler, or name one in CXX. {error}"))?;

    // Cargo shows tests only the libraries that lie under target/, so reach this one through a link there.
    let link = Path::new(&env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?).join("mlx-lib");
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

fn choose_wheel() -> Result<&'static Wheel, String> {
    let has_nvidia_driver = ["/proc/driver/nvidia/version", "/dev/nvidiactl"].iter().any(|p| Path::new(p).exists());
    let detected = match (on_macos(), has_nvidia_driver) {
        (true, _) => "metal",
        (false, true) => "cuda",
        (false, false) => "cpu",
    };
    let backend = setting("TAILRACE_MLX_BACKEND").unwrap_or_else(|| detected.into());
    let wheel = WHEELS.iter().find(|wheel| wheel.backend == backend);
    wheel.ok_or_else(|| format!("TAILRACE_MLX_BACKEND is {backend:?}; it must be cpu, cuda or metal"))
}

/// Installs outside target/, so that a binary from `cargo install` outlives its build folder.
fn install(wheel: &Wheel) -> Result<PathBuf, String> {
    let data = setting("XDG_DATA_HOME").or_else(|| Some(env::var("HOME").ok()? + "/.local/share"));
    let data = data.ok_or("set HOME or XDG_DATA_HOME, so that MLX has somewhere to be installed")?;
    let site = Path::new(&data).join(format!("tailrace/{}-{MLX_VERSION}", wheel.package));
    if !site.exists() {
        // Renamed into place, so that an interrupted or concurrent build never leaves half an installation.
        let staging = site.with_file_name(format!("staging-{}", process::id()));
        let installed = download_and_unpack(wheel, &staging).and_then(|unpacked| match fs::rename(unpacked, &site) {
            Err(error) if !site.exists() => Err(format!("cannot create {}: {error}", site.display())),
            _ => Ok(()),
        });
        let _ = fs::remove_dir_all(&staging);
        installed?;
    }
    Ok(site.join("mlx"))
}

fn download_and_unpack(wheel: &Wheel, staging: &Path) -> Result<PathBuf, String> {
    let hashes: String = wheel.hashes.iter().map(|hash| format!(" --hash=sha256:{hash}")).collect();
    let pinned = format!("{}=={MLX_VERSION}{hashes}\n", wheel.package);
    let unwritable = |error| format!("cannot write {}: {error}; set XDG_DATA_HOME elsewhere", staging.display());
    fs::create_dir_all(staging).and_then(|()| fs::write(staging.join("pinned.txt"), pinned)).map_err(unwritable)?;
    pip(staging, &["download", "--no-deps", "--require-hashes", "--requirement", "pinned.txt", "--dest", "."])?;

    let mut names = fs::read_dir(staging).map_err(unwritable)?.flatten().map(|entry| entry.file_name());
    let checked = names.find(|name| name.to_string_lossy().ends_with(".whl")).ok_or("pip downloaded no wheel")?;
    // With its dependencies this time: the CUDA build needs NVIDIA's libraries beside it.
    pip(staging, &["install", "--no-compile", "--target", "site", &checked.to_string_lossy()])?;
    Ok(staging.join("site"))
}

fn pip(folder: &Path, arguments: &[&str]) -> Result<(), String> {
    let python = setting("PYTHON").unwrap_or_else(|| "python3".into());
    let mut command = Command::new(&python);
    command.current_dir(folder).args(["-m", "pip"]).args(arguments).args(["--quiet", "--only-binary=:all:"]);
    let problem = match command.output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).into_owned(),
        Err(error) => error.to_string(),
    };
    Err(format!(
        "`{python} -m pip {}` could not get MLX {MLX_VERSION}:\n{problem}\n\
         MLX needs Python 3.10 or later with pip (name it in PYTHON), on macOS 14 or later or on Linux with glibc 2.35 \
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
