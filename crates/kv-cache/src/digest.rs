//! Names for prefixes.

use tailrace_types::{AdapterId, TileKey, TokenId};

/// What one entry of the KV cache was computed from: a token, or a row of an image's features.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Symbol(u64);

impl Symbol {
    pub fn token(token: TokenId) -> Self {
        Self(token.into())
    }

    /// Rows take the words of the tile's key in turn, so four of them tell it from any other tile.
    pub fn feature(tile: TileKey, row: usize) -> Self {
        let word = u64::from_le_bytes(tile.0.as_chunks().0[row % 4]);
        Self(word.wrapping_add(row as u64) | 1 << 63)
    }
}

/// Names a prefix, or the root of a tree of prefixes. Digests are part of the disk cache's format.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Digest(pub [u8; 32]);

impl Digest {
    /// The root for requests with this `cache_salt`.
    pub fn root(salt: &str) -> Self {
        Self(blake3::derive_key("tailrace KV cache root", salt.as_bytes()))
    }

    /// The root that takes this one's place for requests with a LoRA adapter.
    pub fn adapted(self, adapter: AdapterId) -> Self {
        Self(blake3::derive_key("tailrace KV cache adapter", &[self.0, adapter.0].concat()))
    }

    /// This prefix, followed by `symbols`.
    pub fn then(self, symbols: &[Symbol]) -> Self {
        let bytes: Vec<u8> = symbols.iter().flat_map(|symbol| symbol.0.to_le_bytes()).collect();
        Self(blake3::keyed_hash(&self.0, &bytes).into())
    }

    /// A name of its own for something that belongs to this prefix.
    pub fn labelled(self, label: &str) -> Self {
        Self(blake3::derive_key("tailrace KV cache label", &[&self.0, label.as_bytes()].concat()))
    }
}
