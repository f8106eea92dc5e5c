// Sharing MLX's CUDA stream and arrays with our own kernels.
#include <dlfcn.h>

#include "mlx/stream.h"
#include "mlx/version.h"
#include "tailrace-mlx/src/bridge.rs.h"

namespace tailrace {

namespace {

// MLX declares these in headers that need the CUDA toolkit, and one binary must serve every build of the library.
// They mirror backend/cuda/allocator.h and the first members of CommandEncoder in backend/cuda/device.h.
struct CudaBuffer {
  void* data;
  size_t size;
  int device;
};

struct CudaEncoder {
  void* device;
  void* stream;
};

static_assert(MLX_VERSION_NUMERIC == 32005, "check both layouts against this version's headers");

}  // namespace

size_t cuda_stream() {
  void* get_command_encoder = dlsym(RTLD_DEFAULT, "_ZN3mlx4core2cu19get_command_encoderENS0_6StreamE");
  if (!get_command_encoder) throw std::runtime_error("this build of MLX has no CUDA back end");
  if (std::string_view(mx::version()).substr(0, 6) != "0.32.5") {
    throw std::runtime_error(std::string("the loaded MLX is ") + mx::version() + ", not the one built against");
  }
  auto& encoder = reinterpret_cast<CudaEncoder& (*)(mx::Stream)>(get_command_encoder)(mx::default_stream(mx::Device::gpu));
  return reinterpret_cast<size_t>(encoder.stream);
}

uint64_t cuda_address(const Raw& array) {
  auto buffer = array.buffer();
  return reinterpret_cast<uint64_t>(static_cast<CudaBuffer*>(buffer.ptr())->data) + array.offset();
}

Handle cuda_wrap(uint64_t address, Ints dims, uint8_t code, rust::Box<Owner> owner) {
  struct Lent {
    CudaBuffer buffer;
    rust::Box<Owner> owner;
  };
  auto* lent = new Lent{{reinterpret_cast<void*>(address), 0, 0}, std::move(owner)};
  mx::allocator::Data data(mx::allocator::Buffer(&lent->buffer), [lent](mx::allocator::Buffer) { delete lent; });
  auto array = own(Raw(std::move(data), to_shape(dims), to_dtype(code)));
  lent->buffer.size = array->nbytes();
  return array;
}

}  // namespace tailrace
