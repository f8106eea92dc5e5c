# shellcheck shell=bash disable=SC2034
# Sourced by .ci/archive and .ci/wheel, with their arguments. Builds the binary unless one is given, and describes it.
set -euo pipefail
shopt -s nullglob
root=$(cd "$(dirname "$0")/.." && pwd)
target=${CARGO_TARGET_DIR:-$root/target}
python=${PYTHON:-python3}

if [ "$(uname)" = Darwin ]; then
    # Otherwise pip and the compiler aim at the builder's macOS, and the result runs on nothing older.
    export MACOSX_DEPLOYMENT_TARGET=14.0 TAILRACE_MLX_PLATFORM=${TAILRACE_MLX_PLATFORM:-macosx_14_0_arm64}
fi
[ $# -gt 0 ] || cargo build --release --locked --manifest-path "$root/Cargo.toml"
binary=${1:-$target/release/tailrace}
version=$(cargo pkgid --manifest-path "$root/Cargo.toml" | sed 's/.*[#@]//')

# The binary knows which MLX it was linked against: it is the last of its search paths.
if [ "$(uname)" = Darwin ]; then
    library=$(otool -l "$binary" | sed -n 's|^ *path \(/.*\) (offset.*|\1|p' | tail -n 1)
else
    library=$(LC_ALL=C readelf --dynamic "$binary" | sed -n 's|.*PATH).*:\(/.*\)\]$|\1|p')
fi
site=${library%/mlx/lib}
infos=("$site"/mlx_{cpu,cuda_*,metal}-*.dist-info)
if [ -z "$library" ] || [ ${#infos[@]} -ne 1 ]; then
    echo "$binary must use an MLX that pip installed; build it without TAILRACE_MLX_DIR" >&2
    exit 1
fi
IFS=- read -r backend mlx_version <<<"$(basename "${infos[0]}" .dist-info | sed 's/^mlx//; s/_//g')"

# copy_mlx SITE FOLDER: in the packages' own layout, which MLX's search paths expect. MLX compiles kernels against
# include/ at run time.
copy_mlx() {
    mkdir -p "$2/mlx"
    cp -R "$1"/mlx/{lib,include} "$2/mlx/"
    cp -R "$1"/mlx_*.{dist-info,libs} "$1"/nvidia* "$2/"
}

copy_licenses() {
    mkdir -p "$1"
    cp "$root/.ci/runtime-licenses.txt" "$1/runtime.txt"
    find "$root/crates/server/page" -name '*-license.txt' -exec cp {} "$1" ';'
    "$python" "$root/.ci/crate_licenses.py" "$root/Cargo.toml" >"$1/crates.txt"
}
