//! What the worker thread needs of a model of any kind.

use crate::StepError;

/// A loaded model with its queue. It is made on the worker thread and never leaves it.
pub trait Served {
    /// Takes new requests and does one short piece of work. False if there was none, and the model then rests until the
    /// worker is woken. An error ends this model, and `DeviceLost` every model.
    ///
    /// When `is_contended`, others are waiting for the thread. The device must then be left idle, so that a model is
    /// charged for its own time and holds back no token during another's turn.
    fn step(&mut self, is_contended: bool) -> Result<bool, StepError>;

    /// Called before each step once the model is to be unloaded, until it returns true.
    fn stop(&mut self) -> bool {
        true
    }
}
