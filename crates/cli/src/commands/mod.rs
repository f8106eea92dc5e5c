//! One file for each command.

mod bench;
mod chat;
mod check;
mod completions;
mod convert;
mod download;
mod generate;
mod inspect;
mod list;
mod rm;
mod serve;

pub use bench::Bench;
pub use chat::Chat;
pub use check::Check;
pub use completions::Completions;
pub use convert::Convert;
pub use download::Download;
pub use generate::Generate;
pub use inspect::Inspect;
pub use list::List;
pub use rm::Rm;
pub use serve::Serve;
