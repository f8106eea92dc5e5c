//! `tailrace generate`.

use std::{
    io::{self, IsTerminal, Read},
    path::PathBuf,
};

use anyhow::{Result, ensure};
use clap::Args;
use tailrace_prompt::{Chat, Message, Part};
use tailrace_server::{Input, RawPrompt};

use crate::{
    settings::{LogArgs, ModelArgs, PromptArgs},
    terminal::{Answer, Asking, PROGRESS_INTERVAL},
};

#[derive(Args)]
pub struct Generate {
    /// The user's message [default: standard input]
    prompt: Option<String>,
    /// An image file to put before the message; may be repeated
    #[arg(long, short, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// Continue the text as it stands, with no chat template
    #[arg(long, conflicts_with_all = ["image", "system"])]
    raw: bool,
    #[command(flatten)]
    asking: Asking,
    #[command(flatten)]
    model: ModelArgs,
    #[command(flatten)]
    prompts: PromptArgs,
    #[command(flatten)]
    logging: LogArgs,
}

impl Generate {
    pub fn run(self) -> Result<()> {
        self.logging.start();
        let input = self.input()?;
        let generator = self.model.start_generator(&self.prompts, PROGRESS_INTERVAL)?;
        let figures =
            tokio::runtime::Runtime::new()?.block_on(Answer::default().print(&generator, input, self.asking.options()));
        generator.engine().shutdown();
        figures.map(|figures| tracing::info!("{figures}"))
    }

    fn input(&self) -> Result<Input> {
        let text = match &self.prompt {
            Some(text) if text != "-" => text.clone(),
            _ => {
                ensure!(!io::stdin().is_terminal(), "give a prompt as an argument, or on standard input");
                let mut bytes = Vec::new();
                io::stdin().read_to_end(&mut bytes)?;
                encoding_rs::UTF_8.decode(&bytes).0.into_owned()
            }
        };
        if self.raw {
            return Ok(Input::Raw(vec![RawPrompt::Text { text, add_special: true }]));
        }
        let images = self.image.iter().map(|file| self.asking.image(file));
        let user =
            Message { content: images.chain([Ok(Part::Text(text))]).collect::<Result<_>>()?, ..Message::default() };
        Ok(Chat { messages: [self.asking.opening(), vec![user]].concat(), ..Chat::default() }.into())
    }
}
