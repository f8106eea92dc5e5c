//! A request's whole conversation: that of `previous_response_id`, then its own items with their references looked up.

use std::sync::{Arc, LazyLock};

use serde_json::Value;

use super::{
    items::InputItem,
    store::{Item, ResponseStore},
};
use crate::{
    ApiError,
    api::{history::Tagged, ids::random_bytes},
    budget::Share,
    json,
};

const PREVIOUS: &str = "previous_response_id";

/// Without it, anyone could work out the id of a guessed item, and so learn whether someone else had sent it.
static ID_KEY: LazyLock<[u8; 32]> = LazyLock::new(random_bytes);

#[derive(Default)]
pub(super) struct Conversation {
    pub entries: Vec<Entry>,
    /// The same items, as the store takes them. `None` if the response is not to be stored.
    pub to_store: Option<Vec<Arc<Item>>>,
}

pub(super) struct Entry {
    pub item: Tagged<InputItem>,
    /// Its place in the request's `input`, if it is there.
    pub index: Option<usize>,
}

impl Entry {
    pub fn path(&self) -> String {
        path(self.index)
    }
}

fn path(index: Option<usize>) -> String {
    index.map_or_else(|| PREVIOUS.into(), |index| format!("input[{index}]"))
}

impl Conversation {
    /// `share` grows by what is read from the store, as if it had come in the body.
    pub fn gather(
        previous: Option<&str>,
        input: Vec<Tagged<InputItem>>,
        is_stored: bool,
        store: &ResponseStore,
        share: &mut Share,
    ) -> Result<Self, ApiError> {
        let mut conversation = Self { entries: Vec::new(), to_store: is_stored.then(Vec::new) };
        if let Some(id) = previous {
            let missing = || ApiError::invalid(PREVIOUS, not_stored("response", id, store));
            let response = store.get(id).ok_or_else(|| missing().with_code("previous_response_not_found"))?;
            if response.output.is_none() {
                return Err(ApiError::invalid(PREVIOUS, "that response is still being generated"));
            }
            response.items().try_for_each(|item| conversation.add_stored(item.clone(), None, share))?;
        }
        for (index, item) in input.into_iter().enumerate() {
            let Some(id) = referenced_id(&item) else {
                conversation.add_new(item, index);
                continue;
            };
            let missing = || ApiError::invalid(path(Some(index)), not_stored("item", id, store));
            let stored = store.item(id).ok_or_else(|| missing().with_code("item_not_found"))?;
            conversation.add_stored(stored, Some(index), share)?;
        }
        Ok(conversation)
    }

    fn add_stored(&mut self, stored: Arc<Item>, index: Option<usize>, share: &mut Share) -> Result<(), ApiError> {
        let values = json::count_values(&stored.json).map_err(ApiError::internal)?;
        share.grow(stored.json.len() + values * size_of::<Value>())?;
        self.entries.push(Entry { item: serde_json::from_str(&stored.json).map_err(ApiError::internal)?, index });
        if let Some(items) = &mut self.to_store {
            items.push(stored);
        }
        Ok(())
    }

    /// The id comes from the item's place and content, so a history that is sent again with each turn is stored once.
    fn add_new(&mut self, item: Tagged<InputItem>, index: usize) {
        if let Some(items) = &mut self.to_store {
            let mut json = serde_json::to_string(&item.fields).expect("JSON can be written");
            json.shrink_to_fit();
            let mut hasher = blake3::Hasher::new_keyed(&ID_KEY);
            let digest = hasher.update(&items.len().to_le_bytes()).update(json.as_bytes()).finalize();
            items.push(Arc::new(Item { id: format!("item_{:.32}", digest.to_hex().as_str()), json }));
        }
        self.entries.push(Entry { item, index: Some(index) });
    }
}

/// A reference may leave its type out.
fn referenced_id(item: &Tagged<InputItem>) -> Option<&str> {
    match item.kind() {
        "item_reference" => Some(item.text("id").unwrap_or_default()),
        "" => item.text("id").filter(|_| item.text("role").is_none()),
        _ => None,
    }
}

pub(super) fn not_stored(what: &str, id: &str, store: &ResponseStore) -> String {
    let reason = match store.capacity() {
        0 => "this server's response_store_size is 0",
        _ => {
            "it has expired, was deleted, or was made with `store: false`. Only recent responses are kept, within \
             response_store_size and until the server restarts"
        }
    };
    format!("the {what} {id:?} was not found: {reason}. Send the whole conversation in `input`")
}
