//! Everything that decides what a sequence's KV cache holds.

use std::{ops::Range, sync::Arc};

use tailrace_kv_cache::{Digest, Symbol};
use tailrace_types::{Prompt, TokenId};

use crate::window::Window;

#[derive(Debug, Clone)]
pub(crate) struct History {
    pub prompt: Arc<Prompt>,
    pub window: Window,
    generated: Vec<TokenId>,
    /// The root of its entries after each number of trims. Entries that survive a trim still depend on the tokens that
    /// it dropped, so each trim starts a new tree, named by all the tokens before it.
    roots: Vec<Digest>,
    short: Option<Short>,
}

/// While a sequence is within LongRoPE's original context, its entries have a tree of their own.
#[derive(Debug, Clone, Copy)]
struct Short {
    limit: usize,
    long_root: Digest,
}

/// A place in a history. At a trim there are two: just before it, and just after.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Position {
    pub tokens: usize,
    pub trims: usize,
}

impl History {
    pub fn new(prompt: Arc<Prompt>, window: Window, salt: &str, short_context: Option<usize>) -> Self {
        let long_root = prompt.adapter.into_iter().fold(Digest::root(salt), Digest::adapted);
        // Trimming keeps a sequence within its cap for good.
        let limit = short_context.map(|limit| if window.cap <= limit { usize::MAX } else { limit });
        let short = limit.filter(|&limit| prompt.tokens.len() <= limit).map(|limit| Short { limit, long_root });
        let root = if short.is_some() { long_root.labelled("short") } else { long_root };
        let mut history = Self { prompt, window, generated: Vec::new(), roots: vec![root], short };
        history.extend_roots();
        history
    }

    /// The most tokens that can be computed before all of them must be computed again, if it is short.
    pub fn short_limit(&self) -> Option<usize> {
        self.short.map(|short| short.limit)
    }

    pub fn has_outgrown_short_context(&self) -> bool {
        self.short_limit().is_some_and(|limit| self.len() > limit)
    }

    /// Moves to the tree of long sequences. It must hold no entries.
    pub fn lengthen(&mut self) {
        if let Some(short) = self.short.take() {
            self.roots = vec![short.long_root];
            self.extend_roots();
        }
    }

    pub fn len(&self) -> usize {
        self.prompt.tokens.len() + self.generated.len()
    }

    pub fn generated(&self) -> &[TokenId] {
        &self.generated
    }

    pub fn push(&mut self, token: TokenId) {
        self.generated.push(token);
        self.extend_roots();
    }

    pub fn root(&self, trims: usize) -> Digest {
        self.roots[trims]
    }

    pub fn tokens(&self, range: Range<usize>) -> impl Iterator<Item = TokenId> {
        self.prompt.tokens.iter().chain(&self.generated).skip(range.start).take(range.len()).copied()
    }

    pub fn symbols(&self, range: Range<usize>) -> Vec<Symbol> {
        let mut symbols: Vec<_> = self.tokens(range.clone()).map(Symbol::token).collect();
        for tile in &self.prompt.tiles {
            let mut first_row = 0;
            for slot in &tile.slots {
                for index in slot.start.max(range.start)..slot.end.min(range.end) {
                    symbols[index - range.start] = Symbol::feature(tile.key, first_row + index - slot.start);
                }
                first_row += slot.len();
            }
        }
        symbols
    }

    /// The symbols of the entries that are held at a position.
    pub fn entries(&self, Position { tokens, trims }: Position) -> Vec<Symbol> {
        if trims == 0 {
            return self.symbols(0..tokens);
        }
        let trimmed = self.window.trimmed(trims);
        [self.symbols(0..trimmed.start), self.symbols(trimmed.end..tokens)].concat()
    }

    /// For each number of trims, most first: the furthest position within `limit` tokens, and the fewest entries from
    /// which a sequence could resume. Those are the ones that the last trim left.
    pub fn resumable(&self, limit: usize) -> impl Iterator<Item = (Position, usize)> + use<> {
        let window = self.window;
        (0..=window.trims_before(limit)).rev().map(move |trims| {
            let least = if trims == 0 { 1 } else { (window.cap - window.stride()).max(1) };
            (Position { tokens: limit.min(window.next_trim(trims)), trims }, least)
        })
    }

    pub fn position(&self, entries: usize, trims: usize) -> Position {
        Position { tokens: entries + self.window.trimmed(trims).len(), trims }
    }

    /// How many leading tokens of the two prompts give the same entries.
    pub fn shared_prompt(&self, other: &Self) -> usize {
        if self.roots[0] != other.roots[0] {
            return 0;
        }
        let ours = &self.prompt;
        let theirs = &other.prompt;
        let tokens = ours.tokens.iter().zip(&theirs.tokens).take_while(|(a, b)| a == b).count();
        let tiles =
            ours.tiles.iter().zip(&theirs.tiles).take_while(|(a, b)| a.key == b.key && a.slots == b.slots).count();
        let differing = ours.tiles[tiles..].iter().chain(&theirs.tiles[tiles..]);
        let shared = differing.filter_map(|tile| tile.slots.first()).map(|slot| slot.start).fold(tokens, usize::min);
        if self.window == other.window { shared } else { shared.min(self.window.cap) }
    }

    fn extend_roots(&mut self) {
        while self.roots.len() <= self.window.trims_before(self.len()) {
            let trims = self.roots.len() - 1;
            let start = trims.checked_sub(1).map_or(0, |before| self.window.next_trim(before));
            let before = self.roots[trims].then(&self.symbols(start..self.window.next_trim(trims)));
            self.roots.push(before.labelled(&format!("trim {} after {}", self.window.stride(), self.window.keep)));
        }
    }
}
