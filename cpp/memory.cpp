// Measuring and limiting MLX's memory.
#include "mlx/memory.h"

// It defines __GLIBC__.
#include <cstdlib>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "tailrace-mlx/src/bridge.rs.h"

namespace tailrace {

Memory memory() { return {mx::get_active_memory(), mx::get_cache_memory(), mx::get_peak_memory()}; }

void reset_peak_memory() { mx::reset_peak_memory(); }

void limit_memory(size_t total, size_t pool) {
  mx::set_memory_limit(total);
  mx::set_cache_limit(pool);
#ifdef __GLIBC__
  // Left alone, glibc raises this threshold as it goes, and freed buffers of many sizes then stay resident as holes.
  mallopt(M_MMAP_THRESHOLD, 128 << 10);
#endif
}

void wire_memory(size_t bytes) { mx::set_wired_limit(bytes); }

void clear_pool() {
  mx::clear_cache();
#ifdef __GLIBC__
  // Small buffers are under the mmap threshold, so they leave holes that only this returns.
  if (!uses_gpu()) malloc_trim(0);
#endif
}

}  // namespace tailrace
