//! Tile encodings, by content. Their bytes are reserved when a sequence pins them, before the tower runs.

use std::collections::BTreeMap;

use tailrace_types::{Action, Tile, TileKey};

#[derive(Debug)]
pub(crate) struct Encodings {
    by_key: BTreeMap<TileKey, Encoding>,
    budget: usize,
}

#[derive(Debug)]
struct Encoding {
    bytes: usize,
    pins: usize,
    encoded: bool,
    last_used: u64,
}

impl Encodings {
    pub fn new(budget: usize) -> Self {
        Self { by_key: BTreeMap::new(), budget }
    }

    pub fn is_encoded(&self, key: TileKey) -> bool {
        self.by_key.get(&key).is_some_and(|encoding| encoding.encoded)
    }

    pub fn used_bytes(&self) -> usize {
        self.by_key.values().map(|encoding| encoding.bytes).sum()
    }

    /// The bytes that no sequence needs.
    pub fn evictable_bytes(&self) -> usize {
        self.unpinned().map(|(_, encoding)| encoding.bytes).sum()
    }

    pub fn least_recent(&self) -> Option<(u64, TileKey)> {
        self.unpinned().map(|(key, encoding)| (encoding.last_used, *key)).min()
    }

    /// `tiles` has the size of each.
    pub fn can_pin(&self, tiles: &BTreeMap<TileKey, usize>) -> bool {
        let others = self.by_key.iter().filter(|(key, encoding)| encoding.pins > 0 && !tiles.contains_key(key));
        others.map(|(_, encoding)| &encoding.bytes).chain(tiles.values()).sum::<usize>() <= self.budget
    }

    /// Pins tiles for which `can_pin` holds, each as often as it is listed, and evicts others to make room.
    pub fn pin(&mut self, tiles: impl Iterator<Item = (TileKey, usize)>, actions: &mut Vec<Action>) {
        for (key, bytes) in tiles {
            self.by_key.entry(key).or_insert(Encoding { bytes, pins: 0, encoded: false, last_used: 0 }).pins += 1;
        }
        while self.used_bytes() > self.budget {
            self.discard(self.least_recent().expect("the pinned tiles fit").1, actions);
        }
    }

    pub fn unpin(&mut self, key: TileKey, now: u64) {
        let encoding = self.by_key.get_mut(&key).expect("the tile is pinned");
        encoding.pins -= 1;
        encoding.last_used = now;
        if !encoding.encoded && encoding.pins == 0 {
            self.by_key.remove(&key);
        }
    }

    pub fn encode(&mut self, tile: &Tile, actions: &mut Vec<Action>) {
        self.by_key.get_mut(&tile.key).expect("the tile is pinned").encoded = true;
        actions.push(Action::Encode { tile: tile.clone() });
    }

    /// A pinned tile keeps its reservation, and is encoded again when needed.
    pub fn discard(&mut self, key: TileKey, actions: &mut Vec<Action>) {
        let Some(encoding) = self.by_key.get_mut(&key) else { return };
        if std::mem::take(&mut encoding.encoded) {
            actions.push(Action::FreeEncoding { key });
        }
        if encoding.pins == 0 {
            self.by_key.remove(&key);
        }
    }

    fn unpinned(&self) -> impl Iterator<Item = (&TileKey, &Encoding)> {
        self.by_key.iter().filter(|(_, encoding)| encoding.pins == 0)
    }
}
