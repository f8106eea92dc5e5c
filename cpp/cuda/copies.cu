// Copying rows of hidden states and entries of KV caches.
#include "rope.cuh"

// Passed by value, which saves an upload.
struct RowList {
  int rows[256];
};

// Strides and widths are in units of two bytes, which divide every element.
KERNEL(256) select_rows(const u16* x, i64 stride, int width, const __grid_constant__ RowList list, u16* out) {
  await_inputs();
  int column = blockIdx.y * 256 + threadIdx.x;
  if (column < width) out[i64(blockIdx.x) * width + column] = x[list.rows[blockIdx.x] * stride + column];
}

template <typename Unit>
INLINE void copy_units(const u8* source, u8* target, i64 bytes) {
  for (i64 at = blockIdx.x * 256 + threadIdx.x; at < bytes / i64(sizeof(Unit)); at += gridDim.x * 256) {
    reinterpret_cast<Unit*>(target)[at] = reinterpret_cast<const Unit*>(source)[at];
  }
}

// Copies `bytes` of each head.
KERNEL(256) copy_heads(const u8* source, i64 source_pitch, u8* target, i64 target_pitch, i64 bytes) {
  await_inputs();
  source += blockIdx.y * source_pitch;
  target += blockIdx.y * target_pitch;
  if ((u64(source) | u64(target) | bytes) % 16 == 0) {
    copy_units<uint4>(source, target, bytes);
  } else {
    copy_units<u16>(source, target, bytes);
  }
}

// Rotates entry x of head y in place.
KERNEL(64) shift_keys(Real* entries, i64 head_stride, int width, Rope rope, int shift) {
  await_inputs();
  Real* entry = entries + blockIdx.y * head_stride + i64(blockIdx.x) * width;
  for (int pair = threadIdx.x; pair < rope.pairs; pair += 64) {
    int2 at = rope.dimensions(pair);
    float2 result = rotated(widen(entry[at.x]), widen(entry[at.y]), rope.rotation(pair, shift));
    entry[at.x] = narrow(result.x);
    entry[at.y] = narrow(result.y);
  }
}
