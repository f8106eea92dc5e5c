"""The wheel's `tailrace` command: chooses an MLX library, then becomes the binary.

pip cannot choose a package by the driver, and MLX's CUDA builds do not even load without one.
"""

import ctypes
import os
import sys
from importlib import metadata
from pathlib import Path

BINARY = Path(__file__).parent / "bin" / "tailrace"
# The oldest driver that each package takes, as 12040 for CUDA 12.4.
CUDA_PACKAGES = {"mlx-cuda-13": 13000, "mlx-cuda-12": 12040}


class UnusableError(Exception):
    """Says why an installed package cannot be used."""


def library_folder(package: str, library: str) -> Path:
    installed = metadata.distribution(package)
    pins = [requirement.partition(";")[0].strip() for requirement in metadata.requires("tailrace") or []]
    if f"{package}=={installed.version}" not in pins:
        raise UnusableError(f"tailrace was not built for its version, {installed.version}; reinstall tailrace")
    path = Path(str(installed.locate_file(f"mlx/lib/{library}")))
    # All of MLX's packages install the same file, so the last one wins.
    sizes = [file.size for file in installed.files or [] if file.name == library]
    if not path.is_file() or (sizes and path.stat().st_size not in sizes):
        raise UnusableError(f"another MLX package has replaced or removed its {library}; reinstall it alone")
    return path.parent


def check_driver(oldest: int) -> None:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise UnusableError(f"NVIDIA's driver cannot be loaded ({error}); a container needs --gpus all") from None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < oldest:
        raise UnusableError("NVIDIA's driver is too old for it")
    if driver.cuInit(0):
        raise UnusableError("NVIDIA's driver offers no GPU")


def cuda_folder() -> Path | None:
    """Without one, the binary loads the CPU build that lies beside it."""
    for package, oldest_driver in CUDA_PACKAGES.items():
        try:
            folder = library_folder(package, "libmlx.so")
            check_driver(oldest_driver)
            return folder
        except metadata.PackageNotFoundError:
            continue
        except UnusableError as reason:
            print(f"warning: {package} is not used, because {reason}", file=sys.stderr, flush=True)
    return None


def search_first(variable: str, folder: Path) -> None:
    os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))


def main() -> None:
    if sys.platform == "darwin":
        try:
            search_first("DYLD_LIBRARY_PATH", library_folder("mlx-metal", "libmlx.dylib"))
        except (metadata.PackageNotFoundError, UnusableError) as reason:
            sys.exit(f"error: cannot use mlx-metal: {reason}")
    elif folder := cuda_folder():
        search_first("LD_LIBRARY_PATH", folder)
    os.execv(BINARY, ["tailrace", *sys.argv[1:]])


if __name__ == "__main__":
    main()
