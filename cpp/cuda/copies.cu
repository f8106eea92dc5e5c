// Copying rows of hidden states and of the KV cache.
#include "common.cuh"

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

KERNEL(256) copy_columns(Rows x, int width, Rows out) {
  await_inputs();
  int column = blockIdx.y * 256 + threadIdx.x;
  if (column < width) out[blockIdx.x][column] = x[blockIdx.x][column];
}

// `[heads, pool_rows, row_bytes]` in the pool, and `[heads, copied rows, row_bytes]` outside it.
struct ArrayPair {
  u8* pool;
  u8* copy;
  int heads, row_bytes;
};

// Consecutive rows of the pool, and where they start in a copy.
struct Run {
  i64 pool_row;
  int copy_row, count;
};

struct RowCopy {
  ArrayPair arrays[96];
  Run runs[64];
  i64 pool_rows, copy_rows;
};

template <typename Unit>
INLINE void copy_units(const u8* source, u8* target, i64 bytes) {
  for (i64 at = blockIdx.x * 256 + threadIdx.x; at < bytes / i64(sizeof(Unit)); at += gridDim.x * 256) {
    reinterpret_cast<Unit*>(target)[at] = reinterpret_cast<const Unit*>(source)[at];
  }
}

// Block y is a run and z an array. The blocks along x share its bytes.
KERNEL(256) copy_rows(const __grid_constant__ RowCopy copy, int into_pool) {
  await_inputs();
  ArrayPair arrays = copy.arrays[blockIdx.z];
  Run run = copy.runs[blockIdx.y];
  i64 bytes = i64(run.count) * arrays.row_bytes;
  for (int head = 0; head < arrays.heads; head++) {
    u8* pooled = arrays.pool + (head * copy.pool_rows + run.pool_row) * arrays.row_bytes;
    u8* copied = arrays.copy + (head * copy.copy_rows + run.copy_row) * arrays.row_bytes;
    u8* source = into_pool ? copied : pooled;
    u8* target = into_pool ? pooled : copied;
    if ((u64(source) | u64(target) | bytes) % 16 == 0) {
      copy_units<uint4>(source, target, bytes);
    } else {
      copy_units<u16>(source, target, bytes);
    }
  }
}
