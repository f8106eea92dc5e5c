// Makes MLX's CPU build look like its CUDA build to tailrace. Stock ops still run on the CPU.
#include <dlfcn.h>

#include <atomic>

#include "device.h"
#include "mlx/allocator.h"
#include "mlx/stream.h"

namespace mlx::core {

namespace {

// As cpp/cuda_interop.cpp expects them.
struct CudaBuffer {
  void* data;
  size_t size;
};

struct CudaEncoder {
  void* device;
  void* stream;
};

struct CudaAllocator : allocator::Allocator {
  allocator::Buffer malloc(size_t size) override { return allocator::Buffer(new CudaBuffer{std::malloc(size), size}); }
  size_t size(allocator::Buffer buffer) const override { return static_cast<CudaBuffer*>(buffer.ptr())->size; }

  void free(allocator::Buffer buffer) override {
    auto* owned = static_cast<CudaBuffer*>(buffer.ptr());
    if (owned) std::free(owned->data);
    delete owned;
  }
};

std::atomic<bool> uses_gpu = true;

bool is_in_mlx(void* code) {
  Dl_info library;
  return dladdr(code, &library) && std::string_view(library.dli_fname).ends_with("libmlx.so");
}

}  // namespace

allocator::Allocator& allocator::allocator() {
  static auto* only = new CudaAllocator;
  return *only;
}

void* allocator::Buffer::raw_ptr() { return ptr_ ? static_cast<CudaBuffer*>(ptr_)->data : nullptr; }

int device_count(Device::DeviceType) { return 1; }

void set_default_device(const Device& device) { uses_gpu = device == Device::gpu; }

const Device& default_device() {
  static const Device cpu(Device::cpu), gpu(Device::gpu);
  // `dladdr` is slow, and every stock op comes here.
  thread_local std::unordered_map<void*, bool> callers;
  auto [caller, is_new] = callers.try_emplace(__builtin_return_address(0));
  if (is_new) caller->second = is_in_mlx(caller->first);
  return uses_gpu && !caller->second ? gpu : cpu;
}

Stream default_stream(Device) {
  static auto real =
      reinterpret_cast<Stream (*)(Device)>(dlsym(RTLD_NEXT, "_ZN3mlx4core14default_streamENS0_6DeviceE"));
  return real(Device::cpu);
}

const std::unordered_map<std::string, std::variant<std::string, size_t>>& device_info(const Device&) {
  static const std::unordered_map<std::string, std::variant<std::string, size_t>> info{
      {"device_name", "emulated GPU"},
      {"free_memory", MEMORY_BYTES},
      {"compute_capability_major", size_t(capability() / 10)}};
  return info;
}

namespace cu {

void* get_command_encoder(Stream) {
  static CudaEncoder encoder{nullptr, &encoder};
  return &encoder;
}

}  // namespace cu

}  // namespace mlx::core
