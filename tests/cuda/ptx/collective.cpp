// Instructions that a warp's lanes, or a block's warps, run together.
#include "statement.h"

namespace {

Action shuffle(const Statement& statement) {
  auto targets = statement.list(0, U32);
  Register source = statement.operand(1, U32), amounts = statement.operand(2, U32), bounds = statement.operand(3, U32);
  bool up = statement.has("up"), down = statement.has("down"), butterfly = statement.has("bfly");
  return [=](Warp& warp) {
    u32 is_in_range[LANES];
    warp.assign<u32>(targets[0], [&](int lane) {
      int amount = warp.get(amounts, lane) & 31, segment = warp.get(bounds, lane) >> 8 & 31;
      int bound = (lane & segment) | (warp.get(bounds, lane) & 31 & ~segment);
      int chosen = (lane & segment) | (amount & ~segment);
      int from = up ? lane - amount : down ? lane + amount : butterfly ? lane ^ amount : chosen;
      is_in_range[lane] = up ? from >= bound : from <= bound;
      if (!is_in_range[lane]) from = lane;
      return warp.active >> from & 1 ? warp.values<u32>(source)[from] : POISON * 0x01010101u;
    });
    if (targets.size() > 1) warp.assign<u32>(targets[1], [&](int lane) { return is_in_range[lane]; });
  };
}

// `vote`, `match` and `redux`. Each lane folds its members' values with `fold(total, own, other, other_lane)`.
template <typename Fold>
Action fold_members(const Statement& statement, u32 start, Fold fold) {
  Register target = statement.operand(0, U32), source = statement.operand(1, U32), members = statement.operand(2, U32);
  return [=](Warp& warp) {
    const u32* values = warp.values<u32>(source);
    warp.assign<u32>(target, [&](int lane) {
      u32 total = start, included = warp.get(members, lane);
      warp.each_lane([&](int other) {
        if (included >> other & 1) total = fold(total, values[lane], values[other], other);
      });
      return total;
    });
  };
}

Action fold(const Statement& statement) {
  auto by = [&](u32 start, auto combine) {
    return fold_members(statement, start, [=](u32 total, u32, u32 other, int) { return combine(total, other); });
  };
  // Flipping the top bit makes signed numbers sort as unsigned ones.
  u32 flip = statement.has("s32") ? 1u << 31 : 0;
  if (statement.name == "match") {
    return fold_members(statement, 0,
                        [](u32 total, u32 own, u32 other, int at) { return total | (own == other) << at; });
  }
  if (statement.has("ballot")) {
    return fold_members(statement, 0, [](u32 total, u32, u32 other, int at) { return total | (other & 1) << at; });
  }
  if (statement.has("add")) return by(0, std::plus());
  if (statement.has("any") || statement.has("or")) return by(0, std::bit_or());
  if (statement.has("all") || statement.has("and")) return by(~0u, std::bit_and());
  if (statement.has("max")) return by(flip, [=](u32 a, u32 b) { return (a ^ flip) > (b ^ flip) ? a : b; });
  if (statement.has("min")) return by(~flip, [=](u32 a, u32 b) { return (a ^ flip) < (b ^ flip) ? a : b; });
  return nullptr;
}

// `bar.sync` and `bar.red`.
void decode_named_barrier(const Statement& statement, Instruction& instruction) {
  bool reduces = statement.has("red");
  Register id = statement.operand(reduces, U32);
  Register threads =
      statement.resolve(statement.operands.size() > 1u + 2 * reduces ? statement.operands[1 + reduces] : "0", U32);
  Register vote = statement.resolve(reduces ? statement.operands.back() : "0", U32);
  auto barrier_of = [=](Warp& warp) -> auto& {
    return warp.block->barriers.at(warp.get(id, std::countr_zero(warp.active)));
  };
  instruction.members = statement.resolve("-1", U32);
  instruction.is_ready = [=](Warp& warp) {
    NamedBarrier& barrier = barrier_of(warp);
    if (!warp.awaited_round) {
      warp.awaited_round = barrier.round;
      barrier.arrivals += std::popcount(warp.active);
      barrier.votes += std::popcount(warp.ballot(vote));
      warp.block->progress++;
    }
    u32 expected = warp.get(threads, std::countr_zero(warp.active));
    if (barrier.arrivals >= (expected ? expected : warp.block->live_threads)) {
      barrier = {.round = barrier.round + 1, .last_votes = barrier.votes, .last_arrivals = barrier.arrivals};
    }
    if (barrier.round == *warp.awaited_round) return false;
    warp.awaited_round.reset();
    return true;
  };
  if (!reduces) return;
  instruction.action = [=, target = statement.operand(0, U32), counts = statement.has("popc"),
                        all = statement.has("and")](Warp& warp) {
    const NamedBarrier& barrier = barrier_of(warp);
    u32 result = counts ? barrier.last_votes
                 : all  ? barrier.last_votes == barrier.last_arrivals
                        : barrier.last_votes > 0;
    warp.assign<u32>(target, [=](int) { return result; });
  };
}

}  // namespace

bool decode_collective(const Statement& statement, Instruction& instruction) {
  const std::string& name = statement.name;
  bool is_barrier = name == "bar" || name == "barrier";
  if (is_barrier && !statement.has("warp") && !statement.has("arrive")) {
    decode_named_barrier(statement, instruction);
    return true;
  }
  if (name == "shfl") instruction.action = shuffle(statement);
  if (name == "vote" || name == "redux" || (name == "match" && statement.has("any")))
    instruction.action = fold(statement);
  if (!instruction.action && !(is_barrier && statement.has("warp"))) return false;
  instruction.members = statement.operand(statement.operands.size() - 1, U32);
  return true;
}
