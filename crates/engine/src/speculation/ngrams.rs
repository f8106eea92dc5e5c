//! An index of the places at which each n-gram of a growing text ends.

use tailrace_types::TokenId;

/// The most places to a bucket, on average. It then takes 5 or 6 bytes for each token.
const LOAD: usize = 4;
const FEWEST_BUCKETS: usize = 64;

/// A chained hash table. A place is the index of the token after an n-gram, so zero can end a chain.
#[derive(Default)]
pub(super) struct Ngrams<const N: usize> {
    /// The latest place in each bucket.
    latest: Vec<u32>,
    /// For each place, the one before it in its bucket.
    earlier: Vec<u32>,
}

impl<const N: usize> Ngrams<N> {
    /// Takes in the n-grams that have gained a next token. `text` must start with all that it held before.
    pub fn extend(&mut self, text: &[TokenId]) {
        if text.len() > LOAD * self.latest.len() {
            self.latest = vec![0; text.len().div_ceil(LOAD).next_power_of_two().max(FEWEST_BUCKETS)];
            self.earlier = Vec::with_capacity(text.len());
        }
        for place in self.earlier.len()..text.len() {
            let bucket = place.checked_sub(N).map(|start| self.bucket(&text[start..place]));
            self.earlier.push(bucket.map_or(0, |bucket| std::mem::replace(&mut self.latest[bucket], place as u32)));
        }
    }

    /// Every place after the last `N` tokens of `ending`, latest first, among a few places after other n-grams.
    pub fn places(&self, ending: &[TokenId]) -> impl Iterator<Item = usize> {
        let ngram = ending.last_chunk::<N>().filter(|_| !self.latest.is_empty());
        let latest = ngram.map(|ngram| self.latest[self.bucket(ngram)] as usize);
        std::iter::successors(latest, |&place| Some(self.earlier[place] as usize)).take_while(|&place| place > 0)
    }

    fn bucket(&self, ngram: &[TokenId]) -> usize {
        let mix = |hash: u64, &token| (hash.rotate_left(26) ^ u64::from(token)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        (ngram.iter().fold(0, mix) >> (u64::BITS - self.latest.len().ilog2())) as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_finds_what_a_scan_does_as_the_text_grows() {
        let text: Vec<TokenId> = (0..3000u32).map(|at| at.pow(2).wrapping_mul(0x9E37_79B1) >> 29).collect();
        let mut index = Ngrams::<3>::default();
        for length in (0..text.len()).step_by(7) {
            let text = &text[..length];
            index.extend(text);
            let matches = |&place: &usize| text[..place].ends_with(&text[length - 3..]);
            let scanned: Vec<_> = (3..length).rev().filter(matches).collect();
            assert_eq!(index.places(text).filter(matches).collect::<Vec<_>>(), scanned);
            assert!(index.places(text).count() <= scanned.len() + 64);
        }
    }
}
