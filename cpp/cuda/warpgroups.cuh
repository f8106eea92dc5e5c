// Hopper's asynchronous matrix instruction, `wgmma`, which four warps issue together, and the barriers that feed it.
//
// Operands in shared memory are panels: rows of 128 bytes, whose 16-byte units are swizzled by the row. A panel starts
// on a multiple of 1024 bytes.
#pragma once
#include "tensor_cores.cuh"

constexpr int PANEL_ROW_BYTES = 128;

// The byte offset of an octet in a matrix of ROWS rows, which has a panel for every 64 columns.
template <int ROWS>
INLINE u32 panel_offset(u32 row, u32 octet) {
  return (octet / 8 * ROWS + row) * PANEL_ROW_BYTES + (octet % 8 ^ row % 8) * 16;
}

INLINE u8* first_panel(void* memory) { return static_cast<u8*>(memory) + (-shared_address(memory) & 1023); }

// The descriptor of a matrix of ROWS rows: its address, the distance between panels and between runs of 8 rows, and the
// swizzle. Adding a number of 16-byte units moves it.
template <int ROWS>
INLINE u64 describe_panels(const void* start) {
  return (shared_address(start) & 0x3ffff) >> 4 | u64(ROWS * PANEL_ROW_BYTES / 16) << 16 | u64(1024 / 16) << 32 | u64(1) << 62;
}

// How far a descriptor moves to reach the 16 columns of `step`.
template <int ROWS>
INLINE constexpr u32 column_step(int step) {
  return step / 4 * (ROWS * PANEL_ROW_BYTES / 16) + step % 4 * 2;
}

// The same for every lane, and known to the compiler as such.
INLINE int warpgroup_index() { return __shfl_sync(ALL_LANES, threadIdx.x / 128, 0); }

#define SUMS_8(n) "+f"(sums[n][0]), "+f"(sums[n][1]), "+f"(sums[n][2]), "+f"(sums[n][3])
#define SUMS_16(n) SUMS_8(n), SUMS_8(n + 1)
#define SUMS_32(n) SUMS_16(n), SUMS_16(n + 2)
#define SUMS_64(n) SUMS_32(n), SUMS_32(n + 4)
#define SUMS_128(n) SUMS_64(n), SUMS_64(n + 8)
#define NAMES_16 "%0,%1,%2,%3,%4,%5,%6,%7"
#define NAMES_32 NAMES_16 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define NAMES_64 NAMES_32 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define NAMES_128 \
  NAMES_64 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
           ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define WGMMA(N) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." REAL "." REAL " {" NAMES_##N "}, "
#define FROM_REGISTERS(N, operands) \
  asm volatile(WGMMA(N) operands : SUMS_##N(FIRST) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(TRANSPOSED))
#define FROM_SHARED(N, operands) asm volatile(WGMMA(N) operands : SUMS_##N(0) : "l"(a), "l"(b), "n"(ADDS))

// sums[64, N] += a[64, 16] b, into the octets of columns from FIRST. Each warp has 16 rows, laid out as for `mma`. The
// rows of b's panels are its N columns, or with TRANSPOSED its 16 rows.
template <int N, int TRANSPOSED, int FIRST = 0, int OCTETS>
INLINE void start_mma(float (&sums)[OCTETS][4], uint4 a, u64 b) {
  if constexpr (N == 16) FROM_REGISTERS(16, "{%8,%9,%10,%11}, %12, 1, 1, 1, %13;");
  if constexpr (N == 32) FROM_REGISTERS(32, "{%16,%17,%18,%19}, %20, 1, 1, 1, %21;");
  if constexpr (N == 64) FROM_REGISTERS(64, "{%32,%33,%34,%35}, %36, 1, 1, 1, %37;");
  if constexpr (N == 128) FROM_REGISTERS(128, "{%64,%65,%66,%67}, %68, 1, 1, 1, %69;");
}

// The same with both operands in shared memory. Without ADDS it overwrites the sums.
template <int ADDS, int OCTETS>
INLINE void start_shared_mma(float (&sums)[OCTETS][4], u64 a, u64 b) {
  static_assert(OCTETS == 8 || OCTETS == 16);
  if constexpr (OCTETS == 8) FROM_SHARED(64, "%32, %33, %34, 1, 1, 0, 0;");
  if constexpr (OCTETS == 16) FROM_SHARED(128, "%64, %65, %66, 1, 1, 0, 0;");
}

// Keeps the compiler from moving a use of these registers past this point.
template <int OCTETS>
INLINE void pin(float (&sums)[OCTETS][4]) {
  UNROLL for (int n = 0; n < OCTETS; n++) asm volatile("" : SUMS_8(n)::"memory");
}

template <int COUNT>
INLINE void pin(uint4 (&operands)[COUNT]) {
  UNROLL for (uint4& a : operands) asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w)::"memory");
}

// Comes between writing registers and the instructions that read them.
INLINE void open_mma_group() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void close_mma_group() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void await_mma_groups() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Comes between ordinary writes to shared memory and the asynchronous instructions that use it.
INLINE void fence_shared_writes() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Barrier zero is that of `__syncthreads`.
INLINE void sync_warpgroup() { asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory"); }

// A barrier in shared memory, which completes one round after another.
struct Barrier {
  u64 state;

  INLINE void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }

  INLINE void arrive() { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory"); }

  // Arrives once this thread's `start_copy`s so far have landed.
  INLINE void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // Arrives, and holds the round open until bulk copies have brought these bytes.
  INLINE void arrive_expecting(u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes) : "memory");
  }

  INLINE void start_bulk_copy(void* target, const void* source, u32 bytes) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(shared_address(target)), "l"(source), "r"(bytes), "r"(shared_address(this))
                 : "memory");
  }

  // Round -1 is complete from the start.
  INLINE void await(int round) {
    asm volatile(
        "{\n.reg .pred done;\nAGAIN:\n"
        "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra AGAIN;\n}" ::"r"(shared_address(this)),
        "r"(round & 1)
        : "memory");
  }
};
