//! What may be asked of a load.

#[derive(Debug, Clone, Default)]
pub struct LoadOptions {
    /// Quantises float matrices to 4 or 8 bits.
    pub quantize: Option<usize>,
    /// Holds every matrix as dense or affine, even where the ops could read its smaller format.
    pub widens_blocks: bool,
    /// Leaves the vision tower out.
    pub text_only: bool,
    /// Loads the checkpoint's multi-token prediction head, if it has one.
    pub mtp_head: bool,
    /// Keeps only this many of each layer's routed experts in memory, and reads the others when they are chosen.
    pub expert_slots: Option<usize>,
    /// No sequence will hold more entries than this.
    pub longest_sequence: Option<usize>,
    /// No image will have more pixels than this, where the family takes images of any size.
    pub image_pixel_budget: Option<usize>,
    /// Called again and again on the loading thread, while others read the weights.
    pub meanwhile: Option<fn()>,
}

/// How far `--quantize` may go with a matrix.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Precision {
    Any,
    /// Routers, where a small error changes the experts.
    AtLeast8Bits,
    /// Vision towers, as MLX's converters leave them.
    AsStored,
}
