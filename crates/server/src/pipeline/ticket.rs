//! What ties one request to the model that it chose.

use std::sync::Arc;

use tailrace_types::AdapterId;

use crate::latencies::Latencies;

pub(crate) struct Ticket {
    name: String,
    pub(super) adapter: Option<AdapterId>,
    pub(super) latencies: Arc<Latencies>,
    /// Keeps the model loaded.
    _hold: Option<Box<dyn Send + Sync>>,
}

impl Ticket {
    pub fn new(name: String, adapter: Option<AdapterId>, latencies: Arc<Latencies>) -> Self {
        Self { name, adapter, latencies, _hold: None }
    }

    pub fn holding(self, hold: impl Send + Sync + 'static) -> Self {
        Self { _hold: Some(Box::new(hold)), ..self }
    }

    /// The name that the reply gives the model.
    pub fn name(&self) -> &str {
        &self.name
    }
}
