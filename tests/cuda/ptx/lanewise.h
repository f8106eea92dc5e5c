// Instructions that compute each lane's result from that lane's operands.
#pragma once

#include <utility>

#include "statement.h"

// The type of a register that holds a T.
template <typename T>
using Held = std::conditional_t<sizeof(T) < 4, u32, T>;

template <typename Result, typename... Arguments, typename Compute, size_t... INDEX>
Action lanewise_action(const Statement& statement, Compute compute, std::index_sequence<INDEX...>) {
  Register target = statement.operand(0, sizeof(Result) == 8 ? U64 : U32);
  std::array sources{statement.operand(INDEX + 1, sizeof(Arguments) == 8 ? U64 : U32)...};
  return [=](Warp& warp) {
    std::tuple rows{warp.values<Held<Arguments>>(sources[INDEX])...};
    warp.assign<Held<Result>>(target,
                              [&](int lane) { return Result(compute(Arguments(std::get<INDEX>(rows)[lane])...)); });
  };
}

// The first operand gets `compute` of those after it. It runs in inactive lanes too, so it must not trap.
template <typename Result, typename... Arguments, typename Compute>
bool lanewise(const Statement& statement, Instruction& instruction, Compute compute) {
  instruction.action =
      lanewise_action<Result, Arguments...>(statement, compute, std::index_sequence_for<Arguments...>());
  return true;
}

// `setp`, by whether its comparison holds for less, equal, greater and unordered operands.
template <typename T>
bool decode_comparison(const Statement& statement, Instruction& instruction) {
  static const std::map<std::string, u32> OUTCOMES{
      {"lt", 1}, {"lo", 1},  {"eq", 2},  {"le", 3},  {"ls", 3},   {"gt", 4},   {"hi", 4},   {"ne", 5},   {"ge", 6},
      {"hs", 6}, {"num", 7}, {"nan", 8}, {"ltu", 9}, {"equ", 10}, {"leu", 11}, {"gtu", 12}, {"neu", 13}, {"geu", 14}};
  u32 outcomes = OUTCOMES.at(statement.modifiers[0]);
  return statement.operands.size() == 3 && lanewise<u32, T, T>(statement, instruction, [=](T a, T b) {
           return ((a < b ? 1 : a == b ? 2 : a > b ? 4 : 8) & outcomes) != 0;
         });
}
