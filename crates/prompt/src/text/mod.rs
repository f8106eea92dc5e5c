//! Text to tokens and back.

mod detokenizer;
mod literal;
mod plain;
mod tekken;
mod tokenizer;
mod vocabulary;
mod windows;

pub(crate) use detokenizer::Detokenizer;
pub(crate) use literal::{BREAK, Literals, unescape};
pub(crate) use plain::{Frame, Opening, PlainTokenizer};
pub(crate) use tokenizer::Tokenizer;
pub(crate) use vocabulary::Vocabulary;
pub(crate) use windows::Encoded;
