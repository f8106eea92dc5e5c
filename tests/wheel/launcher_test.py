"""Which MLX the installed launcher gives the binary, with stand-ins for the CUDA packages and NVIDIA's driver."""

import os
import re
import subprocess
import sys
import tempfile
import unittest
from importlib import metadata
from pathlib import Path

CPU_BUILD = Path(metadata.distribution("tailrace").locate_file("tailrace/lib"))
PINNED = re.search(r"mlx-cuda-13==([\d.]+)", " ".join(metadata.requires("tailrace")))[1]


class Launcher(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.site = Path(folder.name)
        self.library = self.site / "mlx/lib/libmlx.so"
        self.library.parent.mkdir(parents=True)
        self.library.symlink_to(CPU_BUILD / "mlx/lib/libmlx.so")
        (self.site / "mlx_cpu.libs").symlink_to(CPU_BUILD / "mlx_cpu.libs")
        source = Path(__file__).parent / "../stand_ins/libcuda.c"
        subprocess.run(["cc", "-shared", "-fPIC", source, "-o", self.site / "libcuda.so.1"], check=True)

    def install(self, major, version=PINNED, size=None):
        info = self.site / f"mlx_cuda_{major}-{version}.dist-info"
        info.mkdir()
        (info / "METADATA").write_text(f"Name: mlx-cuda-{major}\nVersion: {version}\n")
        (info / "RECORD").write_text(f"mlx/lib/libmlx.so,,{size or self.library.stat().st_size}\n")

    def launch(self, driver, status=0):
        """Returns whether the package's library was loaded, and the warnings."""
        variables = {"PYTHONPATH": self.site, "LD_LIBRARY_PATH": self.site, "LD_DEBUG": "libs"}
        variables |= {"DRIVER_VERSION": str(driver), "DRIVER_STATUS": str(status)}
        command = [Path(sys.executable).parent / "tailrace", "--version"]
        log = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, check=True).stderr
        loaded = re.search(r"calling init: (.*libmlx.so)", log)[1]
        self.assertIn(Path(loaded).parent.resolve(), [self.library.parent.resolve(), CPU_BUILD / "mlx/lib"])
        return loaded == str(self.library), "\n".join(re.findall("^warning: .*", log, re.MULTILINE))

    def assert_on_cpu(self, outcome, reason):
        self.assertFalse(outcome[0])
        self.assertIn(reason, outcome[1])

    def test_without_an_extra_the_cpu_build_is_used(self):
        self.assertEqual(self.launch(13000), (False, ""))

    def test_cuda_12_runs_on_newer_drivers_too(self):
        self.install(12)
        self.assertEqual([self.launch(12040), self.launch(13010)], [(True, "")] * 2)
        self.assert_on_cpu(self.launch(12020), "too old")

    def test_cuda_13_needs_its_driver_and_a_gpu(self):
        self.install(13)
        self.assertEqual(self.launch(13000), (True, ""))
        self.assert_on_cpu(self.launch(12090), "too old")
        self.assert_on_cpu(self.launch(13000, status=100), "no GPU")
        (self.site / "libcuda.so.1").write_text("damaged")
        self.assert_on_cpu(self.launch(13000), "cannot be loaded")

    def test_of_two_packages_the_one_that_owns_the_library_counts(self):
        self.install(13)
        self.install(12, size=1)
        self.assert_on_cpu(self.launch(12090), "replaced")

    def test_another_version_of_mlx_is_not_loaded(self):
        self.install(13, version="0.99.0")
        self.assert_on_cpu(self.launch(13000), "0.99.0")


unittest.main()
