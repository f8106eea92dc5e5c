//! The histograms that requests fill in, and `/metrics` reports.

use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// In seconds, for each sequence.
pub(crate) struct Latencies {
    pub queue: Histogram,
    pub first_token: Histogram,
    pub token_gap: Histogram,
}

impl Latencies {
    pub fn new() -> Self {
        // From a millisecond to about four minutes.
        let histogram = || Histogram::new(exponential_buckets(0.001, 2.0, 19));
        Self { queue: histogram(), first_token: histogram(), token_gap: histogram() }
    }
}
