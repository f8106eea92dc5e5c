//! Other Linux machines, played by the small libraries in `tests/stand_ins`.

use std::{fs, path::PathBuf, process::Command};

use serde_json::Value;
use tailrace_mlx::device::Device;
use tempfile::TempDir;

use crate::harness::{fails_saying, model, succeeds, tailrace};

fn compile(name: &str, folder: &TempDir) -> PathBuf {
    let source = format!("{}/tests/stand_ins/{name}.c", env!("CARGO_MANIFEST_DIR"));
    let library = folder.path().join(format!("{name}.so.1"));
    succeeds(Command::new("cc").args(["-shared", "-fPIC", &source, "-o"]).arg(&library));
    library
}

#[test]
fn a_gpu_that_cannot_be_used_gives_its_reason() {
    if Device::best() != Device::Cpu {
        return;
    }
    let folder = TempDir::new().unwrap();
    let driver = compile("libcuda", &folder);
    let generate = |device, version| {
        let mut command = tailrace(&["generate", "--model", &model("llama"), "--raw", "--max-tokens", "1", "hello"]);
        command.args(["--device", device]).env("LD_LIBRARY_PATH", folder.path()).env("DRIVER_VERSION", version);
        command
    };
    fails_saying(&mut generate("gpu", "12020"), &["CUDA 12.2", "driver 550"]);
    fails_saying(&mut generate("gpu", "12080"), &["CPU build", "[cuda12]", "BACKEND=cuda12"]);
    fails_saying(&mut generate("gpu", "14000"), &["CPU build", "[cuda13]"]);
    fails_saying(generate("gpu", "12080").env("LD_PRELOAD", &driver).env("NVRTC_MAJOR", "13"), &["CUDA 13 build is"]);
    let hidden = [("DRIVER_STATUS", "100"), ("CUDA_VISIBLE_DEVICES", "7")];
    fails_saying(generate("gpu", "13000").envs(hidden), &["no CUDA-capable device", "DEVICES is \"7\""]);
    fails_saying(generate("gpu", "13000").env("DRIVER_STATUS", "12345"), &["unknown error (12345)"]);

    for (device, warnings) in [("auto", 1), ("cpu", 0)] {
        let output = generate(device, "13000").output().unwrap();
        assert!(output.status.success());
        assert_eq!(String::from_utf8_lossy(&output.stderr).matches("[cuda13]").count(), warnings, "{device}");
    }
}

#[test]
fn the_default_limit_follows_the_tightest_cgroup_above_the_process() {
    for (membership, mount, [limit, usage], unlimited) in [
        ("0::/job/step", "cgroup2 cgroup2 rw", ["memory.max", "memory.current"], "max"),
        (
            "4:memory:/job/step",
            "cgroup cgroup rw,memory",
            ["memory.limit_in_bytes", "memory.usage_in_bytes"],
            "9223372036854771712",
        ),
    ] {
        let folder = TempDir::new().unwrap();
        let root = folder.path().join("groups");
        fs::write(folder.path().join("cgroup"), format!("{membership}\n")).unwrap();
        fs::write(folder.path().join("mountinfo"), format!("30 20 0:26 / {} rw - {mount}\n", root.display())).unwrap();
        for (group, bytes) in [("", unlimited), ("job", "1073741824"), ("job/step", unlimited)] {
            fs::create_dir_all(root.join(group)).unwrap();
            for (file, text) in [(limit, bytes), (usage, "4096"), ("memory.stat", "anon 4096\ntotal_rss 4096\n")] {
                fs::write(root.join(group).join(file), text).unwrap();
            }
        }
        let mut inspect = tailrace(&["inspect", "--model", &model("llama"), "--device", "cpu", "--json"]);
        let plan = succeeds(inspect.current_dir(&folder).env("LD_PRELOAD", compile("cgroup", &folder)));
        assert_eq!(serde_json::from_str::<Value>(&plan).unwrap()["limit"], 768 << 20, "{membership}");
    }
}
