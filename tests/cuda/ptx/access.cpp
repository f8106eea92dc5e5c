// Loads, stores, atomics, asynchronous copies and the barriers in shared memory that they signal.
#include "statement.h"

namespace {

template <typename Element>
Action load_or_store(const Statement& statement) {
  bool loads = statement.name != "st";
  Type type = statement.types[0];
  Space space = statement.space();
  Address address = statement.address(loads);
  auto registers = statement.list(!loads, type);
  u32 bytes = registers.size() * sizeof(Element);
  return [=](Warp& warp) {
    warp.each_lane([&](int lane) {
      if (loads) {
        Element elements[8];
        warp.load(space, address.of(warp, lane), elements, bytes, bytes, lane);
        for (size_t at = 0; at < registers.size(); at++) warp.set(registers[at], lane, type.extend(elements[at]));
      } else {
        auto* target = reinterpret_cast<Element*>(warp.writable(space, address.of(warp, lane), bytes, lane));
        for (Register source : registers) *target++ = warp.get(source, lane);
      }
    });
  };
}

Action load_or_store_any(const Statement& statement) {
  switch (statement.types[0].bytes()) {
    case 1:
      return load_or_store<u8>(statement);
    case 2:
      return load_or_store<u16>(statement);
    case 4:
      return load_or_store<u32>(statement);
    default:
      return load_or_store<u64>(statement);
  }
}

std::function<u64(u64, u64)> atomic_function(const Statement& statement) {
  Type type = statement.types[0];
  // Flipping the top bit makes signed numbers sort as unsigned ones.
  auto rank = [=](u64 value) { return type.extend(value) ^ u64(type.kind == Type::Signed) << 63; };
  if (statement.has("add") && type.is_float()) {
    return [=](u64 a, u64 b) { return encode(type, decode(type, a) + decode(type, b)); };
  }
  if (statement.has("add")) return std::plus();
  if (statement.has("or")) return std::bit_or();
  if (statement.has("and")) return std::bit_and();
  if (statement.has("max")) return [=](u64 a, u64 b) { return rank(a) > rank(b) ? a : b; };
  if (statement.has("min")) return [=](u64 a, u64 b) { return rank(a) < rank(b) ? a : b; };
  if (statement.has("inc")) return [](u64 a, u64 b) { return a >= b ? 0 : a + 1; };
  if (statement.has("exch")) return [](u64, u64 b) { return b; };
  throw Fault("this kind of atomic is not emulated");
}

Action atomic(const Statement& statement) {
  bool returns = statement.name == "atom";
  Type type = statement.types[0];
  Address address = statement.address(returns);
  Register operand = statement.operand(returns + 1, type);
  Register result = statement.resolve(returns ? statement.operands[0] : "_", type);
  return [=, space = statement.space(), combine = atomic_function(statement)](Warp& warp) {
    warp.each_lane([&](int lane) {
      u8* target = warp.writable(space, address.of(warp, lane), type.bytes(), lane);
      u64 before = 0;
      std::memcpy(&before, target, type.bytes());
      u64 after = combine(before, warp.get(operand, lane));
      std::memcpy(target, &after, type.bytes());
      warp.set(result, lane, before);
    });
  };
}

// An `mbarrier`, whose layout PTX leaves open.
struct Barrier {
  u32 parity : 1, expected : 15, missing : 15;
  i32 missing_bytes;

  static Barrier& at(const Warp& warp, Address address, int lane) {
    return *reinterpret_cast<Barrier*>(warp.shared(address.of(warp, lane), sizeof(Barrier), sizeof(Barrier)));
  }

  void update(u32 arrivals, i32 more_bytes) {
    if (arrivals > missing) throw Fault("a barrier has too many arrivals");
    missing -= arrivals;
    missing_bytes += more_bytes;
    if (missing == 0 && missing_bytes == 0) *this = {!parity, expected, expected, 0};
  }
};

bool decode_barrier(const Statement& statement, Instruction& instruction) {
  bool starts = statement.has("init");
  Address address = statement.address(!starts);
  Register last = statement.resolve(starts || statement.operands.size() == 3 ? statement.operands.back() : "0", U32);
  auto each_barrier = [=](auto visit) {
    return [=](Warp& warp) {
      warp.each_lane([&](int lane) { visit(Barrier::at(warp, address, lane), u32(warp.get(last, lane))); });
    };
  };
  if (starts) {
    instruction.action = each_barrier([](Barrier& barrier, u32 count) { barrier = {0, count, count, 0}; });
  } else if (statement.has("arrive") && statement.has("expect_tx") == (statement.operands.size() == 3)) {
    instruction.action = each_barrier([](Barrier& barrier, u32 bytes) { barrier.update(1, bytes); });
  } else if (statement.has("try_wait") && statement.has("parity")) {
    instruction.is_ready = [=](Warp& warp) {
      bool is_over = true;
      each_barrier([&](Barrier& barrier, u32 parity) { is_over &= barrier.parity != parity; })(warp);
      return is_over;
    };
    instruction.action = [done = statement.operand(0, U32)](Warp& warp) {
      warp.assign<u32>(done, [](int) { return 1; });
    };
  }
  return bool(instruction.action);
}

// Lands the active lanes' copies, except those of their last `kept` closed groups and of the open one. -1 lands all.
void land_copies(Warp& warp, int kept) {
  std::erase_if(warp.copies, [&](const PendingCopy& copy) {
    bool lands = warp.active >> copy.lane & 1 && i32(copy.group) + kept < i32(warp.closed_copy_groups[copy.lane]);
    if (lands) std::memcpy(copy.target, copy.data.data(), copy.bytes);
    return lands;
  });
}

// The target is poisoned until the copy is waited for, so a read that is too early or too late shows.
Action start_copy(const Statement& statement) {
  Address target = statement.address(0), source = statement.address(1);
  int bytes = std::stoi(statement.operands[2]);
  Register source_bytes = statement.operand(statement.operands.size() - 1, U32);
  return [=](Warp& warp) {
    warp.each_lane([&](int lane) {
      PendingCopy copy{
          lane, warp.closed_copy_groups[lane], warp.shared(target.of(warp, lane), bytes, bytes), bytes, {}};
      u32 present = warp.get(source_bytes, lane);
      if (present) warp.load(Space::Generic, source.of(warp, lane), copy.data.data(), present, bytes, lane);
      std::memset(copy.target, POISON, bytes);
      warp.copies.push_back(copy);
    });
  };
}

Action bulk_copy(const Statement& statement) {
  Address target = statement.address(0), source = statement.address(1), barrier = statement.address(3);
  return [=, length = statement.operand(2, U32)](Warp& warp) {
    warp.each_lane([&](int lane) {
      u32 bytes = warp.get(length, lane);
      if (bytes % 16) throw Fault("a bulk copy's length is not a multiple of 16");
      warp.load(Space::Generic, source.of(warp, lane), warp.shared(target.of(warp, lane), bytes, 16), bytes, 16, lane);
      Barrier::at(warp, barrier, lane).update(0, -bytes);
    });
  };
}

Action asynchronous_copy(const Statement& statement) {
  if (statement.has("bulk")) return bulk_copy(statement);
  if (statement.has("commit_group")) {
    return [](Warp& warp) { warp.each_lane([&](int lane) { warp.closed_copy_groups[lane]++; }); };
  }
  if (statement.has("wait_all") || statement.has("wait_group")) {
    int kept = statement.has("wait_all") ? -1 : std::stoi(statement.operands[0]);
    return [=](Warp& warp) { land_copies(warp, kept); };
  }
  if (!statement.has("mbarrier")) return start_copy(statement);
  return [barrier = statement.address(0), arrivals = statement.has("noinc")](Warp& warp) {
    land_copies(warp, -1);
    warp.each_lane([&](int lane) { Barrier::at(warp, barrier, lane).update(arrivals, 0); });
  };
}

}  // namespace

bool decode_access(const Statement& statement, Instruction& instruction) {
  const std::string& name = statement.name;
  if (name == "mbarrier") return decode_barrier(statement, instruction);
  if (name == "ld" || name == "ldu" || name == "st") instruction.action = load_or_store_any(statement);
  if (name == "atom" || name == "red") instruction.action = atomic(statement);
  if (name == "cp") instruction.action = asynchronous_copy(statement);
  if (name == "griddepcontrol" && statement.has("wait")) {
    instruction.action = [](Warp& warp) { warp.has_waited |= warp.active; };
  }
  if (name == "griddepcontrol" && statement.has("launch_dependents")) {
    instruction.action = [](Warp& warp) { warp.block->continues_early |= bool(warp.active & ~warp.has_waited); };
  }
  bool is_hint = name == "prefetch" || name == "setmaxnreg";
  return instruction.action || is_hint || name == "fence" || name == "membar";
}
