//! The parameters of sampling.

/// Returned for a row in which no token is allowed, or whose raw logits hold a NaN or positive infinity.
pub const NO_TOKEN: u32 = u32::MAX;

/// How to sample from one row of logits. After the adjustments and the mask, a temperature of zero takes the largest
/// (the first, in a tie). Otherwise, with `z = logit / temperature`, a token is kept if it is the best, or if:
///
/// - fewer than `top_k` tokens have a larger `z`,
/// - those that do hold less than `top_p` of the probability, renormalised over what top-k keeps, and
/// - its probability is at least `min_p` times the best one's.
///
/// The sample is the kept token with the largest `z + gumbel(key, token)`. Unlike a walk along the cumulative
/// distribution, that seldom changes when rounding moves the logits a little.
#[derive(Debug, Clone)]
pub struct SamplingParams<'a> {
    /// No token appears twice.
    pub adjustments: Vec<LogitAdjustment>,
    /// One bit per token, lowest first. Tokens past its end are not allowed.
    pub allowed: Option<&'a [u32]>,
    pub temperature: f32,
    /// Zero is off.
    pub top_k: usize,
    /// One is off.
    pub top_p: f32,
    pub min_p: f32,
    pub key: u32,
}

/// Divides a token's logit by `repetition` if it is positive, multiplies it otherwise, then adds `add`.
#[derive(Debug, Clone, Copy, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct LogitAdjustment {
    pub token: u32,
    pub repetition: f32,
    pub add: f32,
}

pub(crate) const TOKEN_STRIDE: u32 = 0x9E37_79B1;
/// Each round is `h = (h ^ h >> shift) * multiplier`.
pub(crate) const HASH_ROUNDS: [(u32, u32); 2] = [(16, 0x85EB_CA6B), (13, 0xC2B2_AE35)];

/// The noise that sampling adds. It is a pure function, so that every back end samples the same token from the same
/// seed.
pub fn gumbel(key: u32, token: u32) -> f32 {
    let start = token.wrapping_mul(TOKEN_STRIDE).wrapping_add(key);
    let hash = HASH_ROUNDS.iter().fold(start, |h, &(shift, multiplier)| (h ^ (h >> shift)).wrapping_mul(multiplier));
    let uniform = ((hash >> 9) as f32 + 0.5) / (1 << 23) as f32;
    -(-uniform.ln()).ln()
}
