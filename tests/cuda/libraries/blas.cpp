// Stands in for cuBLASLt, for the one product that tailrace asks of it: D = alpha Aᵀ B + beta C, column-major.
#include <library_types.h>

#include <vector>

#include "../ptx/kernel.h"
#include "device.h"

namespace {

struct Layout {
  Type type;
  u64 height, width, pitch;

  u8* at(const void* data, u64 row, u64 column) const { return (u8*)data + (column * pitch + row) * type.bytes(); }
  void check(const void* data) const { global_memory::find(u64(data), at(data, height, width - 1) - (u8*)data); }

  std::vector<float> read(const void* data) const {
    check(data);
    std::vector<float> values(height * width);
    for (u64 index = 0; index < values.size(); index++) {
      u8* element = at(data, index % height, index / height);
      values[index] = decode(type, type.bits == 32 ? *(u32*)element : type.bits == 16 ? *(u16*)element : *element);
    }
    return values;
  }
};

float dot(const float* a, const float* b, u64 length) {
  float sum = 0;
#pragma omp simd reduction(+ : sum)
  for (u64 at = 0; at < length; at++) sum += a[at] * b[at];
  return sum;
}

}  // namespace

// Arguments that do not matter here are left out at the end of a signature.
extern "C" {

int cublasLtCreate() { return 0; }
int cublasLtDestroy() { return 0; }
int cublasLtMatmulDescCreate() { return 0; }
int cublasLtMatmulDescSetAttribute() { return 0; }
int cublasLtMatmulDescDestroy() { return 0; }
int cublasLtMatmulPreferenceCreate() { return 0; }
int cublasLtMatmulPreferenceSetAttribute() { return 0; }
int cublasLtMatmulPreferenceDestroy() { return 0; }

int cublasLtMatrixLayoutCreate(void** layout, cudaDataType type, u64 height, u64 width, u64 pitch) {
  Type wide = type == CUDA_R_16F ? F16 : type == CUDA_R_16BF ? BF16 : F32;
  *layout = new Layout{type == CUDA_R_8F_E4M3 ? Type{Type::E4m3, 8} : wide, height, width, pitch};
  return 0;
}

int cublasLtMatrixLayoutDestroy(void* layout) {
  delete static_cast<Layout*>(layout);
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int, void*, int* found) {
  *found = 1;
  return 0;
}

int cublasLtMatmul(void*, void*, const float* alpha, void* a, void* of_a, void* b, void* of_b, const float* beta,
                   void* c, void* of_c, void* d, void* of_d) {
  auto layout = [](void* handle) { return *static_cast<Layout*>(handle); };
  std::array layouts{layout(of_a), layout(of_b), layout(of_c), layout(of_d)};
  return enqueue([=, alpha = *alpha, beta = *beta] {
    auto left = layouts[0].read(a), right = layouts[1].read(b), added = layouts[2].read(c);
    const Layout& out = layouts[3];
    out.check(d);
    u64 depth = layouts[0].height;
    for (u64 index = 0; index < added.size(); index++) {
      u64 row = index % out.height, column = index / out.height;
      float sum = alpha * dot(&left[row * depth], &right[column * depth], depth);
      u64 bits = encode(out.type, beta ? sum + beta * added[index] : sum);
      std::memcpy(out.at(d, row, column), &bits, out.type.bytes());
    }
    end_overlap();
  });
}
}
