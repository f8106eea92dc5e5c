// PTX's number types, and their values.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>

using u8 = uint8_t;
using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;
using i32 = int32_t;
using i64 = int64_t;

// A kernel did what a GPU would refuse, or what the emulator lacks.
struct Fault : std::runtime_error {
  using runtime_error::runtime_error;
};

struct Type {
  enum Kind { Unsigned, Signed, Float, Bf16, E4m3, Predicate } kind;
  // Of one element.
  int bits;
  // Two for a packed type such as `f16x2`.
  int count = 1;

  bool is_float() const { return kind == Float || kind == Bf16 || kind == E4m3; }
  bool is_wide() const { return bits == 64; }
  int bytes() const { return bits * count / 8; }

  static std::optional<Type> named(std::string name) {
    int count = name.ends_with("x2") ? 2 : 1;
    if (count == 2) name.resize(name.size() - 2);
    if (name == "pred") return Type{Predicate, 32};
    if (name == "bf16") return Type{Bf16, 16, count};
    if (name == "e4m3") return Type{E4m3, 8, count};
    for (int bits : {8, 16, 32, 64}) {
      std::string digits = std::to_string(bits);
      if (name == "b" + digits || name == "u" + digits) return Type{Unsigned, bits, count};
      if (name == "s" + digits) return Type{Signed, bits, count};
      if (name == "f" + digits) return Type{Float, bits, count};
    }
    return std::nullopt;
  }

  // Drops the bits above the type's, and extends its sign.
  u64 extend(u64 value) const {
    int spare = 64 - bits * count;
    return kind == Signed ? u64(i64(value << spare) >> spare) : value << spare >> spare;
  }
};

constexpr Type U32{Type::Unsigned, 32}, U64{Type::Unsigned, 64}, F32{Type::Float, 32};
constexpr Type F16{Type::Float, 16}, BF16{Type::Bf16, 16};

inline float widen_half(bool is_bf16, u16 bits) {
  return is_bf16 ? std::bit_cast<float>(u32(bits) << 16) : float(std::bit_cast<_Float16>(bits));
}

// The element in the low bits.
inline double decode(Type type, u64 bits) {
  if (type.bits == 16) return widen_half(type.kind == Type::Bf16, bits);
  if (type.bits == 32) return std::bit_cast<float>(u32(bits));
  if (type.bits == 64) return std::bit_cast<double>(bits);
  int exponent = bits >> 3 & 15, fraction = bits & 7;
  double size = (bits & 127) == 127 ? NAN : exponent ? std::ldexp(8 + fraction, exponent - 10) : fraction / 512.0;
  return bits & 128 ? -size : size;
}

// To the nearest value of the type.
inline u64 encode(Type type, double value) {
  if (type.bits == 64) return std::bit_cast<u64>(value);
  u32 single = std::bit_cast<u32>(float(value));
  if (type.bits == 32) return single;
  if (type.kind == Type::Float) return std::bit_cast<u16>(_Float16(float(value)));
  if (type.kind == Type::E4m3) {
    // It saturates. Subnormal numbers have the spacing of the lowest exponent.
    double size = std::fmin(std::fabs(value), 448);
    int exponent = std::ilogb(std::fmax(size, 0x1p-6));
    u32 magnitude = 8 * (exponent + 6) + std::nearbyint(std::ldexp(size, 3 - exponent));
    return std::isnan(value) ? 127 : single >> 31 << 7 | magnitude;
  }
  return std::isnan(value) ? 0x7fff : (single + 0x7fff + (single >> 16 & 1)) >> 16;
}
