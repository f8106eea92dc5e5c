// Choosing and describing the device.
#include "mlx/device.h"

#include <cstdlib>

#include "mlx/stream.h"
#include "mlx/version.h"
#include "tailrace-mlx/src/bridge.rs.h"

namespace tailrace {

namespace {

// Set before main, while there is one thread. Without them, f32 matmuls on CUDA keep only ten bits, and MLX throws
// once it has seen many distinct graphs.
[[maybe_unused]] const int defaults_set =
    setenv("MLX_ENABLE_TF32", "0", false) + setenv("MLX_ENABLE_CACHE_THRASHING_CHECK", "0", false);

template <typename T>
std::optional<T> gpu_property(const char* key) {
  const auto& info = mx::device_info(mx::Device::gpu);
  auto found = info.find(key);
  return found == info.end() ? std::nullopt : std::optional(std::get<T>(found->second));
}

}  // namespace

rust::String version() { return mx::version(); }

bool has_gpu() { return mx::device_count(mx::Device::gpu) > 0; }

void use_device(bool gpu) { mx::set_default_device(gpu ? mx::Device::gpu : mx::Device::cpu); }

bool uses_gpu() { return mx::default_device() == mx::Device::gpu; }

rust::String gpu_name() { return gpu_property<std::string>("device_name").value_or("GPU"); }

size_t gpu_memory() {
  // Metal names the share of unified memory that it can keep resident; CUDA, what other programs have left.
  auto usable = gpu_property<size_t>("max_recommended_working_set_size");
  return usable ? *usable : gpu_property<size_t>("free_memory").value();
}

size_t compute_capability_major() { return gpu_property<size_t>("compute_capability_major").value_or(0); }

void synchronize() { mx::synchronize(); }

}  // namespace tailrace
