//! What `generate` and `chat` share: their flags, and a reply printed as it arrives.

use std::{
    io::{self, IsTerminal, Write},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use clap::{Args, ValueEnum};
use tailrace_prompt::{Delta, Detail, Image, Message, Part, Role};
use tailrace_server::{Finish, Generator, Input, Options};

/// How often a long prefill is logged.
pub const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct Asking {
    /// low uses one tile for each image
    #[arg(long, default_value = "high")]
    detail: DetailChoice,
    /// A system prompt
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Stop a reply after this many tokens
    #[arg(long, value_name = "TOKENS")]
    max_tokens: Option<usize>,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
}

#[derive(Clone, Copy, ValueEnum)]
enum DetailChoice {
    Low,
    #[value(alias = "auto")]
    High,
}

impl Asking {
    pub fn options(&self) -> Options {
        Options { max_tokens: self.max_tokens, seed: self.seed, ..Options::default() }
    }

    /// The messages that come before the user's first.
    pub fn opening(&self) -> Vec<Message> {
        self.system.iter().map(|text| Message::text(Role::System, text)).collect()
    }

    pub fn image(&self, file: &Path) -> Result<Part> {
        let bytes = std::fs::read(file).with_context(|| format!("cannot read the image {}", file.display()))?;
        let detail = if matches!(self.detail, DetailChoice::Low) { Detail::Low } else { Detail::High };
        Ok(Part::Image(Image { bytes: bytes.into(), detail }))
    }
}

/// As much of a reply as has been printed.
#[derive(Default)]
pub struct Answer {
    pub content: String,
    pub reasoning: String,
}

impl Answer {
    /// The answer goes to standard output, and any reasoning to standard error. It returns a line of figures.
    pub async fn print(&mut self, generator: &Generator, input: Input, options: Options) -> Result<String> {
        generator.engine().ready().await?;
        let start = Instant::now();
        let mut first_token = None;
        let mut finish = None;
        let mut generation = generator.start(input, options).await?;
        while let Some(update) = generation.next().await {
            let update = update?;
            first_token.get_or_insert_with(|| start.elapsed());
            finish = update.finish;
            update.deltas.into_iter().try_for_each(|delta| self.show(delta))?;
        }
        writeln!(io::stdout())?;
        let usage = generation.usage();
        let first_token = first_token.unwrap_or_default();
        let rate = usage.completion_tokens.saturating_sub(1) as f64 / (start.elapsed() - first_token).as_secs_f64();
        let read = usage.prompt_tokens;
        let written = usage.completion_tokens;
        let mut figures = format!("read {read} tokens in {first_token:.2?}, and wrote {written} at {rate:.1} a second");
        if finish == Some(Finish::Length) {
            figures += "; reached the token limit";
        }
        if usage.trimmed_tokens > 0 {
            figures += &format!("; forgot {} early tokens", usage.trimmed_tokens);
        }
        Ok(figures)
    }

    fn show(&mut self, delta: Delta) -> io::Result<()> {
        match delta {
            Delta::Reasoning(text) => {
                self.reasoning += &text;
                write(io::stderr(), &text)
            }
            Delta::Content(text) | Delta::ToolCall { name: text, .. } | Delta::Arguments { text, .. } => {
                if self.content.is_empty() && !self.reasoning.is_empty() {
                    write(io::stderr(), "\n\n")?;
                }
                self.content += &text;
                write(io::stdout(), &text)
            }
        }
    }
}

/// A pipe or a file gets the model's exact text.
fn write(mut output: impl Write + IsTerminal, text: &str) -> io::Result<()> {
    let text = if output.is_terminal() { &inert(text) } else { text };
    output.write_all(text.as_bytes()).and_then(|()| output.flush())
}

/// Spells out control characters, with which a model could redraw the screen or write to the clipboard.
fn inert(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        match c {
            '\r' => {}
            c if c.is_control() && !matches!(c, '\n' | '\t') => shown.extend(c.escape_unicode()),
            c => shown.push(c),
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_layout_survives_of_the_control_characters() {
        assert_eq!(super::inert("é\t🙂\r\n\x1b[2J\x07\x7f\u{9b}"), "é\t🙂\n\\u{1b}[2J\\u{7}\\u{7f}\\u{9b}");
    }
}
