//! From a chat or a raw prompt to a stream of updates, in no protocol's spelling.

mod attachments;
mod chat_input;
mod config;
mod encoder;
mod fetch;
mod generation;
mod generator;
mod input;
mod min_tokens;
mod model;
mod options;
mod output;
mod prepare;
mod reply;
mod request_log;
mod ticket;

pub use chat_input::ChatInput;
pub(crate) use chat_input::{Content, ImageSource};
pub use config::GeneratorConfig;
pub use encoder::Encoder;
pub(crate) use encoder::{EmbedRequest, Encoded, PromptChoice, RerankRequest, Truncate};
pub use generation::Generation;
pub use generator::Generator;
pub use input::{Input, RawPrompt};
pub use options::{Options, SamplingOptions};
pub use reply::{CacheMiss, Finish, LogprobEntry, Update, Usage};
pub(crate) use ticket::Ticket;
