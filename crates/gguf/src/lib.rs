//! llama.cpp's GGUF container: its header, its tensor types, its file names and its tokenizer. No weights are read here.

mod files;
mod header;
mod metadata;
mod tensor_type;
mod tokenizer;

pub use files::{choose_model, is_gguf, split_set};
pub use header::{Header, TensorInfo};
pub use metadata::Metadata;
pub use tensor_type::{BlockType, TensorType};
pub use tokenizer::{check_tokenizer, stop_tokens, tokenizer_json};
