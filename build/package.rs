//! Apple's prebuilt packages of MLX, and which one a machine takes.

pub const MLX_VERSION: &str = "0.32.5";

pub struct Package {
    pub name: &'static str,
    /// The SHA-256 of its wheel for each platform.
    pub hashes: &'static [&'static str],
    /// What it needs but does not depend on.
    pub companions: &'static [&'static str],
}

const CPU: Package = Package {
    name: "mlx-cpu",
    hashes: &[
        "4fb802611c867df9f2b5a6b4d7bf233c7732c550ec40e93838da256f111e41e3",
        "60477f5f7228010d39e01185cd45f7e8a461f44d5073ed6bb4fadc79f3da176a",
    ],
    companions: &[],
};

const CUDA_12: Package = Package {
    name: "mlx-cuda-12",
    hashes: &[
        "55e906ff2c9011bb88b6db7f501bf1448b6a59f2917252a7904f6707efb2589d",
        "947cc54171cc3569a7510e2c662f5ef80de5d8035ed795cbd61c2df3174a4e22",
    ],
    // The headers that MLX compiles its kernels against.
    companions: &["nvidia-cuda-runtime-cu12==12.9.*"],
};

const CUDA_13: Package = Package {
    name: "mlx-cuda-13",
    hashes: &[
        "bee138baea9d55c2afe262b628f474240bd21e4fd579dd0557b9d18fb5ce13d4",
        "6956798fc22abb3136acf1ee9cc89a84460637dcd32807550cc17fd1c06bf4e3",
    ],
    companions: &[],
};

const METAL: Package = Package {
    name: "mlx-metal",
    hashes: &[
        "c662c3543b9c5da2cbe121269cdf099d14447a48dac2d4d3e96965df3629c787",
        "4d1803083d1d04092ebb0fdbc1e204bbc6c4c1ddce3732a2409b33ff3b04e26c",
        "b63657c86bcdce634536717b2415464da7b944ef09134cb96e90b3dc8ad043eb",
    ],
    companions: &[],
};

/// `driver` is the CUDA version that NVIDIA's driver supports, as 12040 for 12.4. With a driver that is too old for MLX
/// the CPU build is taken, and the server then says why.
pub fn choose(backend: Option<&str>, on_macos: bool, driver: Option<i32>) -> Result<&'static Package, String> {
    match (backend, driver) {
        (None, _) if on_macos => Ok(&METAL),
        (Some("metal"), _) => Ok(&METAL),
        (Some("cpu"), _) | (None, None | Some(..12040)) => Ok(&CPU),
        (Some("cuda12"), _) | (None | Some("cuda"), Some(..13000)) => Ok(&CUDA_12),
        (None | Some("cuda" | "cuda13"), _) => Ok(&CUDA_13),
        (Some(other), _) => {
            Err(format!("TAILRACE_MLX_BACKEND is {other:?}; it must be cpu, cuda, cuda12, cuda13 or metal"))
        }
    }
}
