// The tensor cores' instructions, for 16-bit operands and sums in f32. cpp/cuda/tensor_cores.cuh has the layouts.
#include "statement.h"

namespace {

constexpr int ROWS = 16, DEPTH = 16, OCTET = 8;

using Registers = std::vector<Register>;
using Left = float[ROWS][DEPTH];
using Right = float[DEPTH][OCTET];

// Calls `visit(quad, column, value)` for the 8 by 8 block that a register holds.
template <typename Visit>
void each_element(const Warp& warp, Register block, bool is_bf16, Visit visit) {
  const u16* halves = warp.values<u16>(block);
  for (int at = 0; at < OCTET * OCTET; at++) visit(at / OCTET, at % OCTET, widen_half(is_bf16, halves[at]));
}

void read_left(const Warp& warp, const Registers& blocks, bool is_bf16, Left& left) {
  for (int block = 0; block < 4; block++) {
    each_element(warp, blocks[block], is_bf16, [&](int row, int column, float value) {
      left[block % 2 * OCTET + row][block / 2 * OCTET + column] = value;
    });
  }
}

// One octet of columns. `before` is null if the sums start from zero.
void multiply(const Warp& warp, const Left& left, const Right& right, const Register* before, const Register* after) {
  float products[ROWS][OCTET] = {};
  for (int row = 0; row < ROWS; row++) {
    for (int k = 0; k < DEPTH; k++) {
#pragma omp simd
      for (int column = 0; column < OCTET; column++) products[row][column] += left[row][k] * right[k][column];
    }
  }
  float sums[4][LANES];
  for (int part = 0; part < 4; part++) {
    const float* own = products[part / 2 * OCTET] + part % 2;
    for (int lane = 0; lane < LANES; lane++) {
      sums[part][lane] = own[2 * lane] + (before ? warp.values<float>(before[part])[lane] : 0);
    }
  }
  for (int part = 0; part < 4; part++) std::ranges::copy(sums[part], warp.values<float>(after[part]));
}

Action mma(const Statement& statement) {
  Registers after = statement.list(0, F32), a = statement.list(1, U32), b = statement.list(2, U32);
  return [=, before = statement.list(3, F32), is_bf16 = statement.has("bf16")](Warp& warp) {
    Left left;
    Right right;
    read_left(warp, a, is_bf16, left);
    for (int block = 0; block < 2; block++) {
      each_element(warp, b[block], is_bf16,
                   [&](int column, int k, float value) { right[block * OCTET + k][column] = value; });
    }
    multiply(warp, left, right, before.data(), after.data());
  };
}

Action load_matrix(const Statement& statement) {
  Registers blocks = statement.list(0, U32);
  return [=, rows = statement.address(1), transposes = statement.has("trans")](Warp& warp) {
    const u16* sources[LANES];
    for (size_t row = 0; row < blocks.size() * OCTET; row++) {
      sources[row] = reinterpret_cast<u16*>(warp.shared(rows.of(warp, row), 16, 16));
    }
    for (size_t block = 0; block < blocks.size(); block++) {
      const u16** source = sources + block * OCTET;
      for (int at = 0; at < OCTET * OCTET; at++) {
        warp.values<u16>(blocks[block])[at] =
            transposes ? source[at % OCTET][at / OCTET] : source[at / OCTET][at % OCTET];
      }
    }
  };
}

// Calls `visit(column, value)` for 8 elements of a row of the matrix that a descriptor with a 128-byte swizzle names.
template <typename Visit>
void each_in_panel(const Warp& warp, u64 descriptor, int row, int first_column, bool is_bf16, Visit visit) {
  if (descriptor >> 62 != 1) throw Fault("only the 128-byte swizzle is emulated");
  auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) * 16; };
  u32 address = field(0) + first_column / 64 * field(16) + row / 8 * field(32) + row % 8 * 128 + first_column % 64 * 2;
  auto* halves = reinterpret_cast<u16*>(warp.shared(address ^ (address >> 7 & 7) << 4, 16, 16));
  for (int column = 0; column < OCTET; column++) visit(column, widen_half(is_bf16, halves[column]));
}

// Each warp does its own rows, and at once.
Action warpgroup_mma(const Statement& statement) {
  Registers sums = statement.list(0, F32), a = statement.list(1, U64);
  Register b = statement.operand(2, U64), adds = statement.operand(3, U32);
  return [=, is_bf16 = statement.has("bf16"), transposes = statement.operands.back() == "1"](Warp& warp) {
    Left left;
    if (a.size() > 1) read_left(warp, a, is_bf16, left);
    for (int at = 0; at < 2 * ROWS && a.size() == 1; at++) {
      int row = at / 2, first = at % 2 * OCTET;
      auto put = [&](int k, float value) { left[row][first + k] = value; };
      each_in_panel(warp, warp.get(a[0], 0), warp.index % 4 * ROWS + row, first, is_bf16, put);
    }
    for (size_t octet = 0; octet < sums.size() / 4; octet++) {
      Right right;
      for (int at = 0; at < DEPTH; at++) {
        int column = at / 2, first = at % 2 * OCTET;
        if (transposes) {
          auto put = [&](int column, float value) { right[at][column] = value; };
          each_in_panel(warp, warp.get(b, 0), at, octet * OCTET, is_bf16, put);
        } else {
          auto put = [&](int k, float value) { right[first + k][column] = value; };
          each_in_panel(warp, warp.get(b, 0), octet * OCTET + column, first, is_bf16, put);
        }
      }
      multiply(warp, left, right, warp.get(adds, 0) ? &sums[4 * octet] : nullptr, &sums[4 * octet]);
    }
  };
}

}  // namespace

bool decode_matrix(const Statement& statement, Instruction& instruction) {
  const std::string& name = statement.name;
  if (name == "wgmma" && !statement.has("mma_async")) return true;
  if (name == "ldmatrix") instruction.action = load_matrix(statement);
  if (statement.types.size() >= 3 && statement.types[0].bits == 32 && statement.types[1].bits == 16) {
    if (name == "mma" && statement.has("m16n8k16")) instruction.action = mma(statement);
    if (name == "wgmma") instruction.action = warpgroup_mma(statement);
  }
  if (instruction.action) instruction.members = statement.resolve("-1", U32);
  return bool(instruction.action);
}
