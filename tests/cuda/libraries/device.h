// The emulated card and its one stream.
#pragma once

#include <cstddef>
#include <functional>

#pragma GCC visibility push(hidden)

constexpr size_t MEMORY_BYTES = size_t(8) << 30;

// 90 for compute capability 9.0.
int capability();

// Does the work now, or adds it to the graph that this thread is capturing. Returns a `CUresult`.
int enqueue(std::function<void()> work);

#pragma GCC visibility pop
