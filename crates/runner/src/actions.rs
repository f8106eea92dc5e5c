//! Carrying out a plan's actions.

use std::collections::HashMap;

use tailrace_models::VisionTower;
use tailrace_ops::{Exported, HiddenStates, KvCache, Ops};
use tailrace_types::{Action, TileKey, Unit};

use crate::positions::distance;

/// Everything that lasts from one step to the next.
pub(crate) struct Caches {
    pub kv: KvCache,
    pub encodings: HashMap<TileKey, HiddenStates>,
}

impl Caches {
    /// Returns the exports, in order.
    pub fn apply(&mut self, actions: &[Action], ops: &Ops, tower: Option<&VisionTower>) -> Vec<Exported> {
        let mut exports = Vec::new();
        for group in actions.chunk_by(go_together) {
            let units = || group.iter().filter_map(transferred).collect::<Vec<_>>();
            match &group[0] {
                Action::Copy { from, to } => self.kv.copy(*from, *to),
                Action::ResetRecurrent { slot } => self.kv.reset(*slot),
                Action::Trim(trim) => self.kv.trim(trim, distance(&trim.prompt, trim.tokens.clone(), tower)),
                Action::Export { .. } => exports.push(self.kv.export(&units())),
                Action::Import { .. } => {
                    self.kv.import(&units(), &group.iter().filter_map(imported).collect::<Vec<_>>())
                }
                Action::Encode { tile } => {
                    let tower = tower.expect("images are refused without a tower");
                    self.encodings.insert(tile.key, tower.encode(ops, tile));
                }
                Action::FreeEncoding { key } => drop(self.encodings.remove(key)),
            }
        }
        exports
    }

    /// What must still be done of a plan that failed.
    pub fn free_encodings(&mut self, actions: &[Action]) {
        for action in actions {
            if let Action::FreeEncoding { key } = action {
                self.encodings.remove(key);
            }
        }
    }
}

/// Neighbouring exports, or imports, of one kind take one copy for each array, however many they are.
fn go_together(a: &Action, b: &Action) -> bool {
    match (a, b) {
        (Action::Export { unit: a }, Action::Export { unit: b }) => KvCache::are_alike(*a, *b),
        // In ascending order, so that no unit is written twice at once.
        (Action::Import { unit: a, .. }, Action::Import { unit: b, .. }) => KvCache::are_alike(*a, *b) && a < b,
        _ => false,
    }
}

fn transferred(action: &Action) -> Option<Unit> {
    if let Action::Export { unit } | Action::Import { unit, .. } = action { Some(*unit) } else { None }
}

fn imported(action: &Action) -> Option<&[u8]> {
    if let Action::Import { bytes, .. } = action { Some(bytes) } else { None }
}
