// Integer, bit and predicate instructions. The build makes signed overflow wrap.
#include "lanewise.h"

namespace {

template <typename T>
bool decode_arithmetic(const Statement& statement, Instruction& instruction) {
  using Double = std::conditional_t<sizeof(T) == 8, __int128, std::conditional_t<std::is_signed_v<T>, i64, u64>>;
  using Wide = std::conditional_t<sizeof(T) == 2, u32, u64>;
  constexpr u32 BITS = 8 * sizeof(T);
  auto unary = [&](auto compute) { return lanewise<T, T>(statement, instruction, compute); };
  auto binary = [&](auto compute) { return lanewise<T, T, T>(statement, instruction, compute); };
  auto shift = [&](auto compute) { return lanewise<T, T, u32>(statement, instruction, compute); };
  const std::string& name = statement.name;
  if (statement.has("cc") || statement.has("sat")) return false;
  if (name == "add") return binary([](T a, T b) { return a + b; });
  if (name == "sub") return binary([](T a, T b) { return a - b; });
  if (name == "div") return binary([](T a, T b) { return b ? Double(a) / b : -1; });
  if (name == "rem") return binary([](T a, T b) { return b ? Double(a) % b : a; });
  if (name == "min") return binary([](T a, T b) { return a < b ? a : b; });
  if (name == "max") return binary([](T a, T b) { return a > b ? a : b; });
  if (name == "and") return binary([](T a, T b) { return a & b; });
  if (name == "or") return binary([](T a, T b) { return a | b; });
  if (name == "xor") return binary([](T a, T b) { return a ^ b; });
  if (name == "not" && statement.has("pred")) return unary([](T a) { return ~a & 1; });
  if (name == "not") return unary([](T a) { return ~a; });
  if (name == "neg") return unary([](T a) { return -a; });
  if (name == "abs") return unary([](T a) { return a > 0 ? a : -a; });
  if (name == "shl") return shift([](T a, u32 by) { return by < BITS ? a << by : 0; });
  if (name == "shr") return shift([](T a, u32 by) { return by < BITS ? a >> by : a >> (BITS - 1) >> 1; });
  if (name == "setp") return decode_comparison<T>(statement, instruction);
  if (name == "mul" && statement.has("lo")) return binary([](T a, T b) { return a * b; });
  if (name == "mul" && statement.has("hi")) return binary([](T a, T b) { return Double(a) * b >> BITS; });
  if (name == "mul") return lanewise<Wide, T, T>(statement, instruction, [](T a, T b) { return Double(a) * b; });
  if (name == "mad" && statement.has("lo")) {
    return lanewise<T, T, T, T>(statement, instruction, [](T a, T b, T c) { return a * b + c; });
  }
  if (name == "mad" && statement.has("wide")) {
    return lanewise<Wide, T, T, Wide>(statement, instruction, [](T a, T b, Wide c) { return Double(a) * b + c; });
  }
  return false;
}

u64 low_bits(u32 count) { return count < 64 ? (1ull << count) - 1 : ~0ull; }

u32 permute(u32 low, u32 high, u32 selectors) {
  u32 result = 0;
  for (int byte = 0; byte < 4; byte++, selectors >>= 4) {
    int8_t chosen = (u64(high) << 32 | low) >> 8 * (selectors & 7);
    result |= u32(u8(selectors & 8 ? chosen >> 7 : chosen)) << 8 * byte;
  }
  return result;
}

u32 look_up_bits(u32 a, u32 b, u32 c, u32 table) {
  u32 result = 0;
  for (int row = 0; row < 8; row++) {
    result |= -(table >> row & 1) & (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
  }
  return result;
}

template <typename T>
bool decode_bits(const Statement& statement, Instruction& instruction) {
  constexpr int BITS = 8 * sizeof(T);
  auto count = [&](auto compute) { return lanewise<u32, T>(statement, instruction, compute); };
  const std::string& name = statement.name;
  bool is_signed = statement.types[0].kind == Type::Signed;
  if (name == "popc") return count([](T a) { return std::popcount(a); });
  if (name == "clz") return count([](T a) { return std::countl_zero(a); });
  if (name == "bfind" && !is_signed) {
    bool from_top = statement.has("shiftamt");
    return count([=](T a) { return a && from_top ? std::countl_zero(a) : BITS - 1 - std::countl_zero(a); });
  }
  if (name == "brev") {
    return lanewise<T, T>(statement, instruction, [](T a) {
      T reversed = 0;
      for (int bit = 0; bit < BITS; bit++) reversed = reversed << 1 | (a >> bit & 1);
      return reversed;
    });
  }
  if (name == "bfe") {
    return lanewise<T, T, u32, u32>(statement, instruction, [=](T a, u32 first, u32 length) {
      u64 field = u64(a) >> first % 64 & low_bits(length);
      return is_signed && field >> (length - 1) % 64 & 1 ? field | ~low_bits(length) : field;
    });
  }
  if (name == "bfi") {
    return lanewise<T, T, T, u32, u32>(statement, instruction, [](T field, T into, u32 first, u32 length) {
      T mask = low_bits(length) << first % 64;
      return (into & ~mask) | (field << first % BITS & mask);
    });
  }
  if (name == "lop3") {
    return lanewise<u32, u32, u32, u32, u32>(statement, instruction, [](auto... all) { return look_up_bits(all...); });
  }
  if (name == "prmt" && statement.modifiers.size() == 1) {
    return lanewise<u32, u32, u32, u32>(statement, instruction, [](auto... all) { return permute(all...); });
  }
  if (name == "shf") {
    bool wraps = statement.has("wrap"), is_left = statement.has("l");
    return lanewise<u32, u32, u32, u32>(statement, instruction, [=](u32 low, u32 high, u32 by) {
      u64 both = u64(high) << 32 | low;
      by = wraps ? by % 32 : std::min(by, 32u);
      return is_left ? both << by >> 32 : both >> by;
    });
  }
  return false;
}

template <typename Signed, typename Unsigned = std::make_unsigned_t<Signed>>
bool decode_sized(const Statement& statement, Instruction& instruction) {
  if (statement.types[0].kind == Type::Signed) return decode_arithmetic<Signed>(statement, instruction);
  return decode_arithmetic<Unsigned>(statement, instruction);
}

}  // namespace

bool decode_integer(const Statement& statement, Instruction& instruction) {
  if (statement.types.size() != 1 || statement.types[0].is_float() || statement.types[0].count > 1) return false;
  switch (statement.types[0].bits) {
    case 16:
      return decode_sized<int16_t>(statement, instruction);
    case 32:
      return decode_sized<i32>(statement, instruction) || decode_bits<u32>(statement, instruction);
    default:
      return decode_sized<i64>(statement, instruction) || decode_bits<u64>(statement, instruction);
  }
}
