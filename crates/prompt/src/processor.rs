//! A checkpoint's tokenizer, templates and image processor, loaded together.

use std::{
    path::Path,
    sync::{Arc, OnceLock},
};

use serde_json::{Map, Value};
use tailrace_types::{Sampling, TokenId};

use crate::{
    Chat, Limit, LoadError, PromptError, ToolFormat,
    checkpoint::Checkpoint,
    gguf,
    grammar::Compiler,
    images::Vision,
    reply::{OutputParser, ReplyShape, Rules, TextOptions, reads_call},
    template::{PROBE, Template, tekken_template},
    text::{BREAK, Literals, Tokenizer, Vocabulary},
};

#[derive(Debug, Clone, Default)]
pub struct Options {
    /// The text of a template to use in place of the checkpoint's.
    pub chat_template: Option<String>,
    /// In place of the format that the template shows.
    pub tool_format: Option<ToolFormat>,
    /// Larger images are refused before they are decoded. `None` takes a limit that suits the image's format.
    pub max_image_pixels: Option<u64>,
    /// Larger images are scaled down to this, in the families that take an image at its own size.
    pub image_pixel_budget: Option<usize>,
}

/// `prepare`, `encode` and `constraint` are CPU work: call them off the async threads.
pub struct Processor {
    pub(crate) tokenizer: Tokenizer,
    pub(crate) literals: Literals,
    pub(crate) stop_tokens: Arc<[TokenId]>,
    /// Indexing the vocabulary takes time and memory, so it waits for the first grammar.
    pub(crate) compiler: OnceLock<Result<Compiler, PromptError>>,
    template: Option<Template>,
    tool_template: Option<Template>,
    /// Or why the model takes no images.
    vision: Result<Vision, String>,
    sampling: Sampling,
    named_tokens: Map<String, Value>,
}

impl Processor {
    /// Needs `tokenizer.json` or `tekken.json`. Every other file is optional. A GGUF file may stand in for the folder.
    pub fn load(folder: &Path, options: &Options) -> Result<Self, LoadError> {
        let (checkpoint, tokenizer) = if tailrace_gguf::is_gguf(folder) && !folder.is_dir() {
            gguf::open(folder)?
        } else {
            let checkpoint = Checkpoint::open(folder)?;
            let tokenizer = Tokenizer::load(folder, &checkpoint)?;
            (checkpoint, tokenizer)
        };
        let vocabulary = &tokenizer.vocabulary;
        let vision = Vision::new(&checkpoint, &tokenizer, options);

        let mut named_tokens = checkpoint.named_tokens();
        if tokenizer.tekken_version.is_some() {
            named_tokens.entry("bos_token").or_insert("<s>".into());
            named_tokens.entry("eos_token").or_insert("</s>".into());
        }
        let built_in = || tekken_template(tokenizer.tekken_version?, tokenizer.id("[THINK]").is_some());
        let compile = |source: Option<String>| {
            let template = source.map(|source| Template::new(source, &named_tokens, options.tool_format));
            template
                .transpose()
                .map_err(|error| LoadError::new(folder, format!("the chat template is invalid: {error}")))
        };
        let (template, tool_template) = match &options.chat_template {
            Some(source) => (compile(Some(source.clone()))?, None),
            None => (
                compile(checkpoint.chat_template("default")?.or_else(built_in))?,
                compile(checkpoint.chat_template("tool_use")?)?,
            ),
        };

        let eos = named_tokens.get("eos_token").and_then(|token| tokenizer.id(token.as_str()?));
        let turn_end = template.as_ref().and_then(|template| {
            let first = *tokenizer.encode(template.turn_end().trim_start(), Limit::default()).ok()?.tokens.first()?;
            vocabulary.is_special(first).then_some(first)
        });
        let syntax = tool_template.as_ref().or(template.as_ref()).map(|template| template.syntax);
        let call_ends = syntax.iter().flat_map(|syntax| syntax.stops).filter_map(|stop| tokenizer.id(stop));
        let message_end = syntax.and_then(|syntax| tokenizer.id(syntax.channels?.end));
        let mut stop_tokens: Vec<_> = checkpoint.eos_ids().chain(eos).chain(turn_end).chain(call_ends).collect();
        stop_tokens.retain(|&token| (token as usize) < vocabulary.len() && Some(token) != message_end);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();

        let placeholder = vision.as_ref().ok().map(|vision| vision.placeholder);
        let controls = vocabulary.added().filter(|&(id, text)| {
            is_control(vocabulary, id, text) || stop_tokens.contains(&id) || Some(id) == placeholder
        });
        let literals = Literals::new(controls.map(|(_, text)| text)).map_err(|error| LoadError::new(folder, error))?;
        Ok(Self {
            tokenizer,
            literals,
            stop_tokens: stop_tokens.into(),
            compiler: OnceLock::new(),
            template,
            tool_template,
            vision,
            sampling: checkpoint.sampling().map_err(|reason| LoadError::new(folder, reason))?,
            named_tokens,
        })
    }

    /// Raw text, in which special tokens count as such. `add_special` adds the tokenizer's BOS, but never a second.
    pub fn encode<'a>(
        &self,
        text: &str,
        add_special: bool,
        limit: impl Into<Limit<'a>>,
    ) -> Result<Vec<TokenId>, PromptError> {
        let limit = limit.into();
        limit.check_size(text.len())?;
        let mut tokens = self.tokenizer.encode(&text.replace(BREAK, &BREAK.to_string().repeat(2)), limit)?.tokens;
        if add_special {
            self.tokenizer.frame(&mut tokens);
        }
        limit.check_length(tokens.len())?;
        Ok(tokens)
    }

    pub fn decode(&self, tokens: &[TokenId], skip_special: bool) -> Result<String, PromptError> {
        let vocabulary = &self.tokenizer.vocabulary;
        if let Some(&id) = tokens.iter().find(|&&id| id as usize >= vocabulary.len()) {
            return Err(PromptError::UnknownToken { id, size: vocabulary.len() });
        }
        let shown = tokens.iter().filter(|&&id| !(skip_special && vocabulary.is_special(id)));
        let bytes: Vec<u8> = shown.flat_map(|&id| vocabulary.bytes(id)).copied().collect();
        let stripped = bytes.strip_prefix(b" ").filter(|_| vocabulary.strips_first_space);
        Ok(String::from_utf8_lossy(stripped.unwrap_or(&bytes)).into_owned())
    }

    /// For a plain completion, which is all content.
    pub fn text_parser(&self, options: &TextOptions) -> OutputParser {
        self.chat_parser(&ReplyShape::default(), &Rules::default(), options)
    }

    pub fn chat_parser(&self, reply: &ReplyShape, rules: &Rules, options: &TextOptions) -> OutputParser {
        OutputParser::new(self.tokenizer.vocabulary.clone(), self.stop_tokens.clone(), reply, rules, options)
    }

    /// Empty for an id that the tokenizer lacks.
    pub fn token_bytes(&self, token: TokenId) -> &[u8] {
        self.tokenizer.vocabulary.bytes(token)
    }

    /// The token's bytes as text, with U+FFFD for part of a character.
    pub fn token_text(&self, token: TokenId) -> String {
        String::from_utf8_lossy(self.token_bytes(token)).into_owned()
    }

    /// The first ordinary token that is other text in the two vocabularies. Models of one family differ in the tokens
    /// that were added to theirs, so those do not count.
    pub fn first_unlike_token(&self, other: &Self) -> Option<TokenId> {
        let [ours, theirs] = [self, other].map(|processor| &processor.tokenizer.vocabulary);
        let is_unlike = |&token: &TokenId| {
            !ours.is_added(token) && !theirs.is_added(token) && ours.bytes(token) != theirs.bytes(token)
        };
        (0..ours.len().min(theirs.len()) as TokenId).find(is_unlike)
    }

    /// One more than the tokenizer's highest id.
    pub fn vocab_size(&self) -> usize {
        self.tokenizer.vocabulary.len()
    }

    /// The end-of-turn ids of the model's config, its generation config, the tokenizer and the template.
    pub fn stop_tokens(&self) -> &[TokenId] {
        &self.stop_tokens
    }

    /// `generation_config.json` over OpenAI's defaults. It is greedy if `do_sample` is false.
    pub fn sampling_defaults(&self) -> &Sampling {
        &self.sampling
    }

    /// `bos_token`, `eos_token` and their like, as text.
    pub fn named_tokens(&self) -> &Map<String, Value> {
        &self.named_tokens
    }

    pub fn chat_template(&self) -> Option<&str> {
        self.template.as_ref().map(Template::source)
    }

    /// True if the template writes tool calls in a form that the parser cannot read, so that they come back as text.
    pub fn has_unreadable_calls(&self) -> bool {
        let Some(template) = self.tool_template.as_ref().or(self.template.as_ref()) else { return false };
        template.takes_tools && template.own_call().is_some_and(|call| !reads_call(template.syntax, call, PROBE))
    }

    /// Whether the model can be offered tools to choose among. Any model can be forced to call one.
    pub fn takes_tools(&self) -> bool {
        self.tool_template.as_ref().or(self.template.as_ref()).is_some_and(|template| template.takes_tools)
    }

    /// Whether the chat template has a place for reasoning.
    pub fn reasons(&self) -> bool {
        let shape = |template: &Template| template.reply_shape(&Chat::default(), "");
        self.template.as_ref().and_then(|template| shape(template).thinking).is_some_and(|thinking| thinking.trained)
    }

    pub fn takes_images(&self) -> bool {
        self.vision.is_ok()
    }

    pub(crate) fn vision(&self) -> Result<&Vision, PromptError> {
        self.vision.as_ref().map_err(|reason| PromptError::Image(format!("cannot use images: {reason}")))
    }

    pub(crate) fn template(&self, chat: &Chat) -> Result<&Template, PromptError> {
        self.tool_template.as_ref().filter(|_| chat.shows_tools()).or(self.template.as_ref()).ok_or_else(|| {
            PromptError::Chat(
                "this checkpoint has no chat template; use /v1/completions, or an instruction-tuned model".into(),
            )
        })
    }
}

/// Some tokenizers leave their role markers unflagged, so those are known by their bars.
fn is_control(vocabulary: &Vocabulary, id: TokenId, text: &str) -> bool {
    vocabulary.is_special(id) || text.starts_with("<|") || text.starts_with("<｜")
}

impl std::fmt::Debug for Processor {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Processor({} tokens)", self.vocab_size())
    }
}
