//! Everything between text and tokens.
//!
//! [`Processor::prepare`] turns a [`Chat`] into a prompt, a [`GrammarConstraint`] limits what the model may answer,
//! and a [`OutputParser`] turns the generated tokens into reasoning, content and tool calls.

mod boundaries;
mod chat;
mod checkpoint;
mod constrain;
mod encoder;
mod error;
mod gguf;
mod grammar;
mod images;
mod infill;
mod job;
mod limit;
mod message_starts;
mod prepare;
mod processor;
mod reply;
mod template;
mod text;
mod truncation;

pub use chat::{Chat, Detail, Ending, Image, Message, Part, ReasoningEffort, Role, Tool, ToolCall};
pub use encoder::{EmbedInput, EncoderProcessor};
pub use error::{LoadError, PromptError};
pub use grammar::{GrammarConstraint, Unenforced};
pub use images::{decode_base64, parse_data_url};
pub use limit::Limit;
pub use message_starts::MessageStarts;
pub use prepare::{ImageMemory, Prepared};
pub use processor::{Options, Processor};
pub use reply::{Delta, Format, OutputParser, ReplyShape, Rules, TextOptions, ToolChoice, ToolFormat};
pub use truncation::Dropped;
