//! Recent responses, in bounded memory. The least recently used goes first.
//!
//! Each response holds every item of its conversation, so it never depends on an earlier one that may have gone. The
//! items are shared, and counted once.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

/// For the tables and the allocator, with each response and each item.
const OVERHEAD: usize = 256;

#[derive(Debug)]
pub(super) struct Item {
    pub id: String,
    pub json: String,
}

#[derive(Debug, Clone)]
pub(super) struct StoredResponse {
    pub json: Arc<str>,
    /// Those of the earlier turns too.
    pub input: Vec<Arc<Item>>,
    /// `None` while it is being generated.
    pub output: Option<Vec<Arc<Item>>>,
}

/// Clones share it.
#[derive(Clone)]
pub(crate) struct ResponseStore {
    capacity: usize,
    tables: Arc<Mutex<Tables>>,
}

#[derive(Default)]
struct Tables {
    /// With the time of its last use.
    responses: HashMap<String, (StoredResponse, u64)>,
    by_last_use: BTreeMap<u64, String>,
    /// With the number of times that responses hold it.
    items: HashMap<String, (Arc<Item>, usize)>,
    clock: u64,
    bytes: usize,
}

impl Item {
    fn bytes(&self) -> usize {
        self.json.len() + OVERHEAD
    }
}

impl StoredResponse {
    pub fn items(&self) -> impl Iterator<Item = &Arc<Item>> {
        self.input.iter().chain(self.output.iter().flatten())
    }

    fn own_bytes(&self) -> usize {
        self.json.len() + self.items().count() * size_of::<Arc<Item>>() + OVERHEAD
    }
}

impl ResponseStore {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, tables: Arc::default() }
    }

    pub(super) fn capacity(&self) -> usize {
        self.capacity
    }

    /// False if it would not fit even alone, and then nothing is evicted for it.
    pub(super) fn insert(&self, id: &str, response: StoredResponse) -> bool {
        self.lock().insert(id, response, self.capacity)
    }

    /// False if the response has been deleted or evicted meanwhile, or no longer fits.
    pub(super) fn complete(&self, id: &str, json: Arc<str>, output: Vec<Arc<Item>>) -> bool {
        let mut tables = self.lock();
        let Some(response) = tables.remove(id) else { return false };
        tables.insert(id, StoredResponse { json, output: Some(output), ..response }, self.capacity)
    }

    pub(super) fn get(&self, id: &str) -> Option<StoredResponse> {
        let tables = &mut *self.lock();
        let (response, last_use) = tables.responses.get_mut(id)?;
        tables.clock += 1;
        tables.by_last_use.remove(last_use);
        tables.by_last_use.insert(tables.clock, id.into());
        *last_use = tables.clock;
        Some(response.clone())
    }

    pub(super) fn item(&self, id: &str) -> Option<Arc<Item>> {
        self.lock().items.get(id).map(|(item, _)| item.clone())
    }

    /// False if there was none.
    pub(super) fn delete(&self, id: &str) -> bool {
        self.lock().remove(id).is_some()
    }

    fn lock(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Tables {
    fn insert(&mut self, id: &str, mut response: StoredResponse, capacity: usize) -> bool {
        if response.own_bytes() + response.items().map(|item| item.bytes()).sum::<usize>() > capacity {
            return false;
        }
        for item in response.input.iter_mut().chain(response.output.iter_mut().flatten()) {
            let (shared, holders) = self.items.entry(item.id.clone()).or_insert_with(|| {
                self.bytes += item.bytes();
                (item.clone(), 0)
            });
            *holders += 1;
            *item = shared.clone();
        }
        self.bytes += response.own_bytes();
        self.clock += 1;
        self.by_last_use.insert(self.clock, id.into());
        self.responses.insert(id.into(), (response, self.clock));
        while self.bytes > capacity
            && let Some((_, oldest)) = self.by_last_use.pop_first()
        {
            self.remove(&oldest);
        }
        true
    }

    fn remove(&mut self, id: &str) -> Option<StoredResponse> {
        let (response, last_use) = self.responses.remove(id)?;
        self.by_last_use.remove(&last_use);
        self.bytes -= response.own_bytes();
        for item in response.items() {
            let (_, holders) = self.items.get_mut(&item.id).expect("a stored response's items are stored");
            *holders -= 1;
            if *holders == 0 {
                self.items.remove(&item.id);
                self.bytes -= item.bytes();
            }
        }
        Some(response)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CAPACITY: usize = 20_000;

    #[test]
    fn whatever_happens_the_bytes_are_those_held_and_stay_within_the_capacity() {
        let mut rng = fastrand::Rng::with_seed(1);
        let store = ResponseStore::new(CAPACITY);
        let item = |number: usize| Arc::new(Item { id: format!("item_{number}"), json: "x".repeat(number * 40) });
        for step in 0..3000_usize {
            let recent = step.saturating_sub(rng.usize(..12)).to_string();
            match rng.u8(..6) {
                0 => _ = store.delete(&recent),
                1 => _ = store.complete(&recent, "{}".into(), vec![item(rng.usize(..99))]),
                _ => {
                    let mut input = store.get(&recent).map(|earlier| earlier.input).unwrap_or_default();
                    input.push(item(rng.usize(..99)));
                    let id = step.to_string();
                    let fits = store.insert(&id, StoredResponse { json: "{}".into(), input, output: None });
                    assert_eq!(store.get(&id).is_some(), fits);
                }
            }
            let tables = store.lock();
            let responses = || tables.responses.values().map(|(response, _)| response);
            let held: HashMap<_, _> =
                responses().flat_map(StoredResponse::items).map(|item| (Arc::as_ptr(item), item.bytes())).collect();
            let bytes = responses().map(StoredResponse::own_bytes).chain(held.values().copied()).sum::<usize>();
            assert_eq!((tables.bytes, tables.items.len()), (bytes, held.len()));
            assert_eq!(tables.by_last_use.len(), tables.responses.len());
            assert!(bytes <= CAPACITY);
        }
    }
}
