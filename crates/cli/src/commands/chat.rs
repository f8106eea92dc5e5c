//! `tailrace chat`.

use std::{
    io::{self, IsTerminal},
    mem::take,
    path::PathBuf,
};

use anyhow::{Result, bail, ensure};
use clap::Args;
use rustyline::{DefaultEditor, error::ReadlineError};
use tailrace_prompt::{Message, Part, Role};
use tailrace_server::{Generator, Options};
use tokio::runtime::Runtime;
use tracing::level_filters::LevelFilter;

use crate::{
    hub::expand_home,
    settings::{LogArgs, ModelArgs, PromptArgs},
    terminal::{Answer, Asking, PROGRESS_INTERVAL},
};

const HELP: &str = "/image FILE adds an image to your next message, /reset starts again, and /exit or Ctrl-D leaves.\n\
    Ctrl-C stops a reply.";

#[derive(Args)]
pub struct Chat {
    #[command(flatten)]
    asking: Asking,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    prompts: PromptArgs,
    #[command(flatten)]
    logging: LogArgs,
}

struct Conversation {
    generator: Generator,
    runtime: Runtime,
    asking: Asking,
    messages: Vec<Message>,
    /// For the next message.
    images: Vec<Part>,
}

impl Chat {
    pub fn run(mut self) -> Result<()> {
        // The server's line for each request would land in the middle of the conversation.
        if self.logging.log_level == LevelFilter::INFO {
            self.logging.log_level = LevelFilter::WARN;
        }
        self.logging.start();
        note(&format!("Loading {}", self.model.model));
        let runtime = Runtime::new()?;
        let generator = self.model.start_generator(&self.prompts, PROGRESS_INTERVAL)?;
        let engine = generator.engine().clone();
        let messages = self.asking.opening();
        let outcome = Conversation { generator, runtime, asking: self.asking, messages, images: Vec::new() }.run();
        engine.shutdown();
        outcome
    }
}

impl Conversation {
    fn run(&mut self) -> Result<()> {
        self.runtime.block_on(self.generator.engine().ready())?;
        note(HELP);
        let mut editor = DefaultEditor::new()?;
        loop {
            eprintln!();
            let line = match editor.readline("> ") {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => continue,
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(error.into()),
            };
            editor.add_history_entry(&line)?;
            if matches!(line.trim(), "/exit" | "/quit") {
                return Ok(());
            }
            match self.obey(&line) {
                // Nobody is reading any more.
                Err(error)
                    if error
                        .downcast_ref::<io::Error>()
                        .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
                {
                    return Err(error);
                }
                Err(error) => eprintln!("error: {error:#}"),
                Ok(()) => {}
            }
        }
    }

    fn obey(&mut self, line: &str) -> Result<()> {
        let (word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
        match word {
            "" => {}
            "/help" => note(HELP),
            "/image" => self.attach(rest.trim())?,
            "/reset" => {
                (self.messages, self.images) = (self.asking.opening(), Vec::new());
                note("Started a new chat.");
            }
            // A message may well begin with a path.
            _ if rest.is_empty() && word.rfind('/') == Some(0) => bail!("{word} is not a command; /help lists them"),
            _ => self.ask(line)?,
        }
        Ok(())
    }

    fn attach(&mut self, typed: &str) -> Result<()> {
        ensure!(self.generator.engine().info().is_some_and(|info| info.takes_images), "this model takes no images");
        ensure!(!typed.is_empty(), "give a file, as in /image photo.jpg");
        self.images.push(self.asking.image(&path(typed))?);
        note("The image goes with your next message.");
        Ok(())
    }

    /// A message that gets no answer is left out of the chat, since a refused one would fail every later turn.
    fn ask(&mut self, text: &str) -> Result<()> {
        let mut messages = self.messages.clone();
        let content = take(&mut self.images).into_iter().chain([Part::Text(text.into())]).collect();
        messages.push(Message { content, ..Message::default() });
        let input = tailrace_prompt::Chat { messages: messages.clone(), ..Default::default() }.into();
        let mut answer = Answer::default();
        let options = Options { truncate: true, ..self.asking.options() };
        let figures = self.runtime.block_on(async {
            tokio::select! {
                figures = answer.print(&self.generator, input, options) => figures,
                signal = tokio::signal::ctrl_c() => Ok(signal.map(|()| "\nStopped.".into())?),
            }
        });
        let Answer { content, reasoning } = answer;
        if !content.is_empty() || !reasoning.is_empty() {
            let reasoning = Some(reasoning).filter(|text| !text.is_empty());
            messages.push(Message { reasoning, ..Message::text(Role::Assistant, content) });
            self.messages = messages;
        }
        figures.map(|figures| note(&figures))
    }
}

/// A path as it stands, or as a shell would read it: terminals quote a file that is dropped on them.
fn path(typed: &str) -> PathBuf {
    let unquoted = shlex::split(typed).filter(|words| words.len() == 1 && !PathBuf::from(typed).exists());
    expand_home(&unquoted.map_or_else(|| typed.to_owned(), |words| words.concat()))
}

/// The program's own words, dimmed to set them apart from the model's.
fn note(text: &str) {
    if io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none() {
        eprintln!("\x1b[2m{text}\x1b[0m");
    } else {
        eprintln!("{text}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_may_be_typed_or_dropped() {
        for typed in ["my cat.png", r"my\ cat.png", "'my cat.png'", "\"my cat.png\""] {
            assert_eq!(path(typed), PathBuf::from("my cat.png"));
        }
        assert_eq!(path("Ada's.png"), PathBuf::from("Ada's.png"));
        assert_eq!(path("~/a.png"), std::env::home_dir().unwrap().join("a.png"));
    }
}
