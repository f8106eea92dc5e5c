// Moves between registers, and between kinds of address.
#include "lanewise.h"

namespace {

template <typename T>
bool decode_copy(const Statement& statement, Instruction& instruction) {
  if (statement.name == "mov" || statement.name == "cvta") {
    return lanewise<T, T>(statement, instruction, [](T a) { return a; });
  }
  return lanewise<T, T, T, u32>(statement, instruction, [](T a, T b, u32 first) { return first & 1 ? a : b; });
}

// A `mov` with a list on one side.
bool decode_packing(const Statement& statement, Instruction& instruction, bool unpacks) {
  Register whole = statement.operand(unpacks, statement.types[0]);
  auto parts = statement.list(!unpacks, U32);
  Type part{Type::Unsigned, int(statement.types[0].bits / parts.size())};
  instruction.action = [=](Warp& warp) {
    warp.each_lane([&](int lane) {
      u64 packed = unpacks ? warp.get(whole, lane) : 0;
      for (size_t at = 0; at < parts.size(); at++) {
        if (unpacks) {
          warp.set(parts[at], lane, part.extend(packed >> at * part.bits));
        } else {
          packed |= part.extend(warp.get(parts[at], lane)) << at * part.bits;
        }
      }
      warp.set(whole, lane, packed);
    });
  };
  return true;
}

bool decode_shared_address(const Statement& statement, Instruction& instruction) {
  Register target = statement.operand(0, U64), source = statement.operand(1, U64);
  instruction.action = [=, sign = statement.has("to") ? -1 : 1](Warp& warp) {
    u64 start = u64(warp.block->shared.data());
    warp.each_lane([&](int lane) { warp.set(target, lane, warp.get(source, lane) + sign * start); });
  };
  return true;
}

}  // namespace

bool decode_move(const Statement& statement, Instruction& instruction) {
  const std::string& name = statement.name;
  if (name != "mov" && name != "cvta" && name != "selp") return false;
  if (statement.operands[0][0] == '{') return decode_packing(statement, instruction, true);
  if (statement.operands[1][0] == '{') return decode_packing(statement, instruction, false);
  if (statement.space() == Space::Shared) return decode_shared_address(statement, instruction);
  if (statement.types[0].is_wide()) return decode_copy<u64>(statement, instruction);
  return decode_copy<u32>(statement, instruction);
}
