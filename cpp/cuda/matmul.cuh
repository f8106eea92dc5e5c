// A bare matmul in f32, and how its blocks share the work. Block x takes some rows, y some tokens, and z a part of
// the columns or a head.
#pragma once
#include "matrix.cuh"

// Up to a block's worth of the assignments of one expert, as a range of `Matmul::order`.
struct ExpertTile {
  int expert, first, count;
};

struct Matmul {
  Matrix matrix;
  Rows x;
  // [splits, tokens, out_stride]
  float* out;
  // Null without experts. With them there is an output row for each assignment, which reads input row assignment /
  // top_k.
  const ExpertTile* tiles;
  const int* order;
  int tokens, out_stride, top_k, splits;
  // How far apart the heads of a stack lie in a row of the input and of the output.
  int x_head, out_head;
};

struct Share {
  i64 first_row;
  int first, count, split;
  Rows x;
  float* out;
};

INLINE Share block_share(const Matmul& matmul, int block_tokens) {
  int head = blockIdx.z / matmul.splits, split = blockIdx.z % matmul.splits, first = blockIdx.y * block_tokens;
  ExpertTile tile = matmul.tiles ? matmul.tiles[blockIdx.y] : ExpertTile{head, first, min(block_tokens, matmul.tokens - first)};
  Rows x{matmul.x.data + head * matmul.x_head, matmul.x.stride};
  float* out = matmul.out + i64(split) * matmul.tokens * matmul.out_stride + head * matmul.out_head;
  return {i64(tile.expert) * matmul.matrix.rows, tile.first, tile.count, split, x, out};
}

INLINE int output_row(const Matmul& matmul, const Share& share, int token) {
  return matmul.order ? matmul.order[share.first + token] : share.first + token;
}
