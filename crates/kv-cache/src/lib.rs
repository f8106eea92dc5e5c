//! Who holds each block of the KV cache, and which prefixes are cached. It is pure: no arrays, files or clocks.
//!
//! `docs/kv-cache.md` explains the design.

mod allocation;
mod allocator;
mod checkpoint;
mod digest;
mod evict;
mod group;
mod integrity;
mod lookup;
mod memo;
mod pool;
mod stored;
mod tree;
mod trim;

pub use allocation::{Allocation, Room};
pub use allocator::KvAllocator;
pub use digest::{Digest, Symbol};
pub use lookup::Hit;
pub use memo::{PrefixMemo, Recalled};
pub use stored::{StoredUnit, longest_stored};
