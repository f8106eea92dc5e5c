//! The keywords of a request's schemas that its grammar leaves out.

/// Proxies commonly allow 4 KiB for all of a reply's headers.
const MAX_SUMMARY_BYTES: usize = 2000;

/// Each entry is printable ASCII with no comma.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Unenforced(Vec<String>);

impl Unenforced {
    /// The entries that fit in a header, then a count of the rest. `None` when everything is enforced.
    pub fn summary(&self) -> Option<String> {
        let mut bytes = 0;
        let fits = |entry: &&String| {
            bytes += entry.len() + 2;
            bytes <= MAX_SUMMARY_BYTES
        };
        let mut entries: Vec<_> = self.0.iter().take_while(fits).cloned().collect();
        if entries.len() < self.0.len() {
            entries.push(format!("and {} more", self.0.len() - entries.len()));
        }
        (!entries.is_empty()).then(|| entries.join(", "))
    }
}
