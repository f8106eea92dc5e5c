//! `min_tokens`: keeps a reply from ending too soon.

use tailrace_types::{Constraint, TokenId};

#[derive(Debug)]
pub(super) struct MinTokens {
    /// How many more tokens must come before a stop token may.
    pub remaining: usize,
    pub stop_tokens: Vec<TokenId>,
    pub vocab_size: usize,
    pub inner: Option<Box<dyn Constraint>>,
}

impl Constraint for MinTokens {
    fn allowed(&mut self) -> Result<Option<Vec<u32>>, String> {
        let inner = self.inner.as_mut().map_or(Ok(None), |inner| inner.allowed())?;
        if self.remaining == 0 {
            return Ok(inner);
        }
        let mut mask = inner.clone().unwrap_or_else(|| {
            let word = |first: usize| u32::MAX >> (first + 32).saturating_sub(self.vocab_size);
            (0..self.vocab_size).step_by(32).map(word).collect()
        });
        for &token in &self.stop_tokens {
            if let Some(word) = mask.get_mut(token as usize / 32) {
                *word &= !(1 << (token % 32));
            }
        }
        // A grammar that has ended allows nothing else, and wins.
        Ok(if mask.iter().any(|&word| word != 0) { Some(mask) } else { inner })
    }

    fn accept(&mut self, token: TokenId) -> Result<(), String> {
        self.remaining = self.remaining.saturating_sub(1);
        self.inner.as_mut().map_or(Ok(()), |inner| inner.accept(token))
    }

    fn fork(&self) -> Option<Box<dyn Constraint>> {
        let inner = match &self.inner {
            Some(inner) => Some(inner.fork()?),
            None => None,
        };
        Some(Box::new(Self { stop_tokens: self.stop_tokens.clone(), inner, ..*self }))
    }

    fn forced(&self) -> Vec<TokenId> {
        self.inner.as_ref().map_or_else(Vec::new, |inner| inner.forced())
    }
}
