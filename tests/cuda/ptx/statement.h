// The text of one instruction, on its way to becoming an `Instruction`.
#pragma once

#include <algorithm>

#include "kernel.h"

// Splits at `separator` outside braces, and trims each piece.
std::vector<std::string> split(const std::string& text, char separator);

struct Address {
  Register base;
  i64 offset;

  u64 of(const Warp& warp, int lane) const { return warp.get(base, lane) + offset; }
};

struct Statement {
  std::string name;
  std::vector<std::string> modifiers, operands;
  // The modifiers that name types, in order.
  std::vector<Type> types;
  // Finds a register, or makes one for a constant or a symbol's address.
  std::function<Register(const std::string&, Type)> resolve;

  bool has(const std::string& modifier) const { return std::ranges::count(modifiers, modifier) > 0; }
  Register operand(int index, Type type) const { return resolve(operands.at(index), type); }

  // Of `{a, b}`, of `a|b` or of a lone operand.
  std::vector<Register> list(int index, Type type) const {
    const std::string& text = operands.at(index);
    std::vector<Register> registers;
    for (auto& item : text[0] == '{' ? split(text.substr(1, text.size() - 2), ',') : split(text, '|')) {
      registers.push_back(resolve(item, type));
    }
    return registers;
  }

  // Of `[base]` or `[base+offset]`.
  Address address(int index) const {
    const std::string& text = operands.at(index);
    auto terms = split(text.substr(1, text.size() - 2), '+');
    return {resolve(terms[0], U64), terms.size() > 1 ? std::stoll(terms[1], nullptr, 0) : 0};
  }

  Space space() const { return has("shared") || has("shared::cta") ? Space::Shared : Space::Generic; }
};

// Each fills in the instruction, or returns false if it is not one of its kind.
bool decode_integer(const Statement&, Instruction&);
bool decode_float(const Statement&, Instruction&);
bool decode_move(const Statement&, Instruction&);
bool decode_access(const Statement&, Instruction&);
bool decode_collective(const Statement&, Instruction&);
bool decode_matrix(const Statement&, Instruction&);
