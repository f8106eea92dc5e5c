//! The tiles of recent images. A chat sends all of its images again with every turn.

use std::{
    collections::VecDeque,
    sync::{
        Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tailrace_types::{Tile, recent_tile_bytes};

use crate::{Detail, Image};

/// Keeps the linear search short, however small the tiles are.
const MAX_IMAGES: usize = 256;

type Entry = ((blake3::Hash, Detail), Vec<Tile>);

#[derive(Debug)]
pub(crate) struct RecentTiles {
    /// The most recently used come first.
    entries: Mutex<VecDeque<Entry>>,
    max_bytes: AtomicUsize,
}

impl Default for RecentTiles {
    fn default() -> Self {
        Self { entries: Mutex::default(), max_bytes: recent_tile_bytes(usize::MAX).into() }
    }
}

impl RecentTiles {
    /// Takes effect with the next image.
    pub fn set_max_bytes(&self, bytes: usize) {
        self.max_bytes.store(bytes, Relaxed);
    }

    pub fn get_or_make<E>(&self, image: &Image, make: impl FnOnce() -> Result<Vec<Tile>, E>) -> Result<Vec<Tile>, E> {
        let key = (blake3::hash(&image.bytes), image.detail);
        let known = self.lock().iter().find(|entry| entry.0 == key).map(|entry| entry.1.clone());
        let tiles = known.map_or_else(make, Ok)?;

        let mut entries = self.lock();
        entries.retain(|entry| entry.0 != key);
        entries.push_front((key, tiles.clone()));
        entries.truncate(MAX_IMAGES);
        let mut bytes = 0;
        let max_bytes = self.max_bytes.load(Relaxed);
        entries.retain(|(_, tiles)| {
            let with_these = bytes + tiles.iter().map(|tile| tile.rgb.len()).sum::<usize>();
            if with_these <= max_bytes {
                bytes = with_these;
            }
            with_these <= max_bytes
        });
        Ok(tiles)
    }

    fn lock(&self) -> MutexGuard<'_, VecDeque<Entry>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use tailrace_types::TileKey;

    use super::*;

    #[test]
    fn the_least_recently_used_image_makes_room() {
        let recent = RecentTiles::default();
        let rgb = Arc::<[u8]>::from(vec![0; 1 << 20]);
        let tile = Tile { key: TileKey([0; 32]), width: 1, height: 1, rgb, slots: Vec::new() };
        let is_made = |file: u8, mebibytes| {
            let image = Image { bytes: [file].into(), detail: Detail::High };
            let mut made = false;
            let make = || {
                made = true;
                Ok::<_, ()>(vec![tile.clone(); mebibytes])
            };
            assert_eq!(recent.get_or_make(&image, make).unwrap().len(), mebibytes);
            made
        };
        assert_eq!([1, 2, 1, 3, 1, 2].map(|file| is_made(file, 100)), [true, true, false, true, false, true]);
        assert!(is_made(4, 300) && is_made(4, 300) && !is_made(1, 100));
        recent.set_max_bytes(20 << 20);
        assert_eq!([5, 5, 6, 5].map(|file| is_made(file, 15)), [true, false, true, true]);
    }
}
