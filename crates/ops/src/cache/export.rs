//! Blocks and recurrent states as bytes, for the disk cache.
//!
//! A unit's bytes are its rows of each array in turn, head after head: layer by layer, keys before values, and codes
//! before scales and biases.

use tailrace_types::Unit;

use super::{KvCache, units::Piece};
use crate::Download;

/// Units on their way to the host.
pub struct Exported {
    download: Box<dyn Download>,
    pieces: Vec<Piece>,
    count: usize,
}

impl KvCache {
    /// Starts copying units that are alike to the host, as they are now.
    pub fn export(&mut self, units: &[Unit]) -> Exported {
        let copies = self.read(units);
        Exported { download: self.store.download(copies), pieces: self.pieces(units[0]), count: units.len() }
    }

    /// Overwrites units that are alike with what [`Self::export`] gave.
    #[allow(unsafe_code)]
    pub fn import(&mut self, units: &[Unit], bytes: &[&[u8]]) {
        let size = self.bytes.unit_bytes(units[0]);
        let fits = units.len() == bytes.len() && bytes.iter().all(|bytes| bytes.len() == size);
        assert!(fits, "import: each of {units:?} takes {size} bytes");
        let pieces = self.pieces(units[0]);
        let sources: Vec<_> = pieces.iter().map(|it| self.store.zeros(&it.shape(units.len()), it.dtype)).collect();
        let regions: Vec<_> = sources.iter().map(|array| (array, 0..array.bytes())).collect();
        let mut fill = |targets: Vec<&mut [u8]>| {
            let mut offset = 0;
            for (target, piece) in targets.into_iter().zip(&pieces) {
                let length = piece.head_bytes();
                for head in target.chunks_mut((units.len() * length).max(1)) {
                    for (rows, bytes) in head.chunks_mut(length).zip(bytes) {
                        rows.copy_from_slice(&bytes[offset..][..length]);
                    }
                    offset += length;
                }
            }
        };
        // SAFETY: the arrays are new, so nothing has borrowed them.
        unsafe { self.store.overwrite(&regions, &mut fill) };
        self.write(units, &sources);
    }
}

impl Exported {
    pub fn is_ready(&self) -> bool {
        self.download.is_ready()
    }

    /// The bytes of each unit.
    pub fn wait(self) -> Vec<Vec<u8>> {
        let size = self.pieces.iter().map(|piece| piece.heads * piece.head_bytes()).sum();
        let mut units: Vec<_> = (0..self.count).map(|_| Vec::with_capacity(size)).collect();
        let mut lengths = self.pieces.iter().map(|piece| piece.head_bytes().max(1));
        self.download.read(&mut |bytes| {
            for (index, rows) in bytes.chunks(lengths.next().expect("each array is a piece")).enumerate() {
                units[index % self.count].extend_from_slice(rows);
            }
        });
        units
    }
}
