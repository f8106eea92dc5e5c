// Runs a launch: its blocks in turn, and each warp for as long as it can go on without the others.
#include <algorithm>

#include "kernel.h"

namespace {

u32 launches = 0, first_overlapping = 1;

// The lanes of a warp that are at one instruction.
struct Path {
  int at;
  u32 lanes;
  bool is_stalled = false;
};

class RunningWarp {
 public:
  RunningWarp(const Kernel& kernel, Warp warp) : kernel(kernel), warp(warp), paths{{0, warp.live}} {}

  // Lanes that have parted meet again because the earliest path always runs first.
  void advance() {
    for (Path& path : paths) path.is_stalled = false;
    for (;;) {
      auto next = std::ranges::find(paths, false, &Path::is_stalled);
      if (next == paths.end()) return;
      Path path = *next;
      paths.erase(next);
      try {
        follow(path);
      } catch (const Fault& fault) {
        throw Fault(std::string(fault.what()) + ", in " + describe(path));
      }
      add(path);
    }
  }

  std::string describe_stall() const { return paths.empty() ? "" : "\n  " + describe(paths[0]); }

 private:
  const Kernel& kernel;
  Warp warp;
  // In order of their instructions.
  std::vector<Path> paths;

  std::string describe(const Path& path) const {
    return "warp " + std::to_string(warp.index) + " at `" + kernel.instructions[path.at].text + "`";
  }

  void add(Path path) {
    if (!path.lanes) return;
    auto place = std::ranges::lower_bound(paths, path.at, {}, &Path::at);
    if (place == paths.end() || place->at != path.at) return void(paths.insert(place, path));
    *place = {path.at, place->lanes | path.lanes};
  }

  // Until it stalls, parts, exits or reaches another path.
  void follow(Path& path) {
    do {
      const Instruction& instruction = kernel.instructions[path.at];
      warp.active = path.lanes;
      if (instruction.guard) {
        warp.active = warp.ballot(*instruction.guard) ^ (instruction.guard_is_negated ? path.lanes : 0);
      }
      path.is_stalled = warp.active && !can_run(instruction, path);
      if (path.is_stalled) return;
      warp.block->progress++;
      if (warp.active && instruction.action) instruction.action(warp);
      path.at++;
      if (!warp.active || (instruction.targets.empty() && !instruction.exits)) continue;
      path.lanes &= ~warp.active;
      return instruction.exits ? exit() : branch(instruction);
    } while (paths.empty() || std::ranges::find(paths, path.at, &Path::at) == paths.end());
  }

  bool can_run(const Instruction& instruction, const Path& path) {
    u32 members = 0;
    if (instruction.members) warp.each_lane([&](int lane) { members |= warp.get(*instruction.members, lane); });
    return !(members & warp.live & ~path.lanes) && (!instruction.is_ready || instruction.is_ready(warp));
  }

  void branch(const Instruction& instruction) {
    if (!instruction.target_index) return add({instruction.targets[0], warp.active});
    warp.each_lane(
        [&](int lane) { add({instruction.targets.at(warp.get(*instruction.target_index, lane)), 1u << lane}); });
  }

  void exit() {
    warp.live &= ~warp.active;
    warp.block->live_threads -= std::popcount(warp.active);
    for (Path& path : paths) path.is_stalled = false;
  }
};

// A value that is `first` in the block's first thread, and grows by `step` in each one after it.
struct Ramp {
  u64 first, step = 0, period = ~0ull;
};

Ramp special_register(const std::string& name, const Launch& launch, std::array<u32, 3> index) {
  int axis = name.back() - 'x';
  if (name.starts_with("%tid.")) return {0, axis == 0};
  if (name.starts_with("%ntid.")) return {axis == 0 ? launch.threads : 1};
  if (name.starts_with("%ctaid.")) return {index.at(axis)};
  if (name.starts_with("%nctaid.")) return {launch.grid.at(axis)};
  if (name == "%laneid") return {0, 1, LANES};
  throw Fault(name + " is not emulated");
}

// Kept from launch to launch, since new pages would cost more than most kernels do.
template <typename T>
std::span<T> aligned_span(std::vector<T>& storage, size_t count) {
  constexpr size_t ALIGNMENT = 1024;
  storage.resize(std::max(storage.size(), count + ALIGNMENT));
  return {storage.data() + -u64(storage.data()) % ALIGNMENT / sizeof(T), count};
}

class RunningGrid {
 public:
  explicit RunningGrid(const Launch& launch) : launch(launch), kernel(*launch.kernel) {
    static std::vector<u32> register_storage;
    static std::vector<u8> shared_storage, local_storage, parameter_storage;
    registers = aligned_span(register_storage, warp_count() * kernel.register_rows * LANES);
    fresh.shared =
        aligned_span(shared_storage, FIRST_SHARED_ADDRESS + kernel.static_shared_bytes + launch.shared_bytes);
    fresh.locals = aligned_span(local_storage, warp_count() * LANES * local_stride());
    fresh.parameters = aligned_span(parameter_storage, launch.arguments.size());
    std::ranges::copy(launch.arguments, fresh.parameters.begin());
    fresh.live_threads = launch.threads;
    fresh.launch = ++launches;
    if (!launch.overlaps) first_overlapping = launches;
    fresh.first_overlapping = first_overlapping;
    for (const Preset& preset : kernel.presets) {
      if (preset.kind == Preset::Number) fill(preset.target, {preset.value});
      if (preset.kind == Preset::Parameter) fill(preset.target, {u64(fresh.parameters.data()) + preset.value});
      if (preset.kind == Preset::Local) fill(preset.target, {u64(fresh.locals.data()) + preset.value, local_stride()});
    }
  }

  bool continues_early = false;

  u64 run_block(std::array<u32, 3> index) {
    Block block = fresh;
    std::ranges::fill(block.shared, POISON);
    for (const Preset& preset : kernel.presets) {
      if (preset.kind == Preset::Special) fill(preset.target, special_register(preset.name, launch, index));
    }
    std::vector<RunningWarp> warps;
    for (u32 at = 0; at < warp_count(); at++) {
      // The order changes from block to block, so that a missing barrier shows whichever way it points.
      Warp warp = warp_at((launches + index[0] + index[1]) % 2 ? at : warp_count() - 1 - at);
      warp.block = &block;
      warp.live = ALL_LANES >> (LANES - std::min<u32>(LANES, launch.threads - warp.index * LANES));
      warp.has_waited = launch.overlaps ? 0 : ALL_LANES;
      warps.emplace_back(kernel, warp);
    }
    while (block.live_threads) {
      u64 before = block.progress;
      for (RunningWarp& warp : warps) warp.advance();
      if (block.progress > before) continue;
      std::string message = "a deadlock:";
      for (RunningWarp& warp : warps) message += warp.describe_stall();
      throw Fault(message);
    }
    continues_early |= block.continues_early;
    return block.progress;
  }

 private:
  const Launch& launch;
  const Kernel& kernel;
  std::span<u32> registers;
  Block fresh;

  u32 warp_count() const { return (launch.threads + LANES - 1) / LANES; }
  u64 local_stride() const { return (kernel.local_bytes + 15) / 16 * 16; }
  Warp warp_at(int index) const { return {nullptr, registers.data() + index * kernel.register_rows * LANES, index}; }

  void fill(Register target, Ramp ramp) const {
    for (u32 index = 0; index < warp_count(); index++) {
      Warp warp = warp_at(index);
      u64 first = ramp.first + index * LANES * ramp.step % ramp.period;
      for (int lane = 0; lane < LANES; lane++) warp.set(target, lane, first + lane * ramp.step);
    }
  }
};

}  // namespace

u64 run(const Launch& launch) {
  RunningGrid grid(launch);
  auto [width, height, depth] = launch.grid;
  u64 instructions = 0;
  for (u32 block = 0; block < width * height * depth; block++) {
    try {
      instructions += grid.run_block({block % width, block / width % height, block / width / height});
    } catch (const Fault& fault) {
      throw Fault(launch.kernel->name + ", block " + std::to_string(block) + ": " + fault.what());
    }
  }
  if (!grid.continues_early) first_overlapping = launches;
  return instructions;
}

void end_overlap() { first_overlapping = launches + 1; }
