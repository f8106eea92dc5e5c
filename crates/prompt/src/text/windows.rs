//! Tokenises long text in overlapping windows, and splices them where they agree.
//!
//! A cut changes only the tokens near it, so the result is that of tokenising the whole. The exception is one
//! unbroken word or number longer than the overlap, which may be split at another place.

use tailrace_types::TokenId;

/// Two windows are in step once this many tokens in a row are the same, and end at the same bytes.
const AGREEING_TOKENS: usize = 4;

#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Encoded {
    pub tokens: Vec<TokenId>,
    /// The byte of the text at which each token ends.
    pub ends: Vec<usize>,
}

/// In bytes. The overlap must be under half of the length.
pub(super) struct Windows {
    pub length: usize,
    pub overlap: usize,
}

impl Windows {
    /// `encode` is given each window, and the result so far.
    pub fn encode<E>(
        &self,
        text: &str,
        mut encode: impl FnMut(&str, &Encoded) -> Result<Encoded, E>,
    ) -> Result<Encoded, E> {
        let mut whole = Encoded::default();
        let mut start = 0;
        loop {
            let end = text.ceil_char_boundary(start + self.length);
            let mut window = encode(&text[start..end], &whole)?;
            window.ends.iter_mut().for_each(|end| *end += start);
            let (kept, skipped) =
                whole.meeting(&window, start + self.overlap / 2).unwrap_or((whole.count_until(start), 0));
            whole.tokens.splice(kept.., window.tokens.drain(skipped..));
            whole.ends.splice(kept.., window.ends.drain(skipped..));
            if end == text.len() {
                return Ok(whole);
            }
            let latest = end - self.overlap;
            let between_tokens = whole.ends[..whole.count_until(latest)].last().filter(|&&at| at > start);
            start = text.ceil_char_boundary(between_tokens.copied().unwrap_or(latest));
        }
    }
}

impl Encoded {
    pub fn count_until(&self, byte: usize) -> usize {
        self.ends.partition_point(|&end| end <= byte)
    }

    /// How many tokens each has at the last place before `byte` where the two agree.
    fn meeting(&self, next: &Self, byte: usize) -> Option<(usize, usize)> {
        let places = next.ends[..next.count_until(byte)].iter().rev();
        places
            .map(|&end| (self.count_until(end), next.count_until(end)))
            .find(|&(ours, theirs)| self.tail(ours).is_some_and(|tail| Some(tail) == next.tail(theirs)))
    }

    fn tail(&self, count: usize) -> Option<(&[TokenId], &[usize])> {
        let first = count.checked_sub(AGREEING_TOKENS)?;
        Some((&self.tokens[first..count], &self.ends[first..count]))
    }
}
