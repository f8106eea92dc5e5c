// A parsed kernel, and running it.
#pragma once

#include <functional>
#include <map>

#include "machine.h"

using Action = std::function<void(Warp&)>;

struct Instruction {
  std::string text;
  std::optional<Register> guard{};
  bool guard_is_negated = false;
  // The lanes that must reach it together.
  std::optional<Register> members{};
  // If set, it blocks until this returns true.
  std::function<bool(Warp&)> is_ready{};
  Action action{};
  // A branch has one, or several and a register that chooses.
  std::vector<int> targets{};
  std::optional<Register> target_index{};
  bool exits = false;
};

// A register that is filled before a block starts.
struct Preset {
  // A number, an offset into the parameters or the thread's locals, or a special register such as `%tid.x`.
  enum Kind { Number, Parameter, Local, Special } kind;
  Register target;
  u64 value;
  std::string name;
};

struct Parameter {
  size_t offset, bytes;
};

struct Kernel {
  std::string name;
  std::vector<Parameter> parameters{};
  std::vector<Instruction> instructions{};
  std::vector<Preset> presets{};
  u32 register_rows = 0;
  u32 local_bytes = 0;
  u32 static_shared_bytes = 0;
  u32 most_threads = 1024;
  u32 most_dynamic_shared_bytes = 48 << 10;
};

struct Launch {
  const Kernel* kernel;
  std::array<u32, 3> grid;
  u32 threads, shared_bytes;
  // Whether it may start while the kernels before it still run.
  bool overlaps;
  std::vector<u8> arguments;
};

// By name.
std::map<std::string, Kernel> parse_ptx(const std::string& text);

// Runs the blocks one after another, and returns how many instructions their warps ran.
u64 run(const Launch& launch);

// Marks a point in the stream that no kernel overlaps.
void end_overlap();
