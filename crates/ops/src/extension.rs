//! The ops and parameters that a tuned form may lack.

/// The portable and CPU forms implement them all. A model that needs one that its tuned form lacks runs in the
/// portable form, and [`crate::Ops`] refuses the call, so no kernel ever ignores a parameter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Extension {
    /// The op `attend_cacheless`.
    CachelessAttention,
}
