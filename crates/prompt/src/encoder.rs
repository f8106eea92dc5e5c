//! From texts, token ids and pairs of texts to the inputs of a model that embeds or reranks.

use std::{collections::BTreeMap, path::Path};

use tailrace_types::{EncoderInput, EncoderTask, TokenId};
use tokenizers::parallelism::MaybeParallelRefIterator;

use crate::{
    Limit, LoadError, PromptError,
    checkpoint::{Checkpoint, read_json},
    text::{Frame, Opening, PlainTokenizer},
};

/// Qwen3-Reranker was trained on one question, and answers it with yes or no.
const QUESTION: &str =
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided.";
const ANSWERS: &str = "Note that the answer can only be \"yes\" or \"no\".";
const USUAL_INSTRUCTION: &str = "Given a web search query, retrieve relevant passages that answer the query";

pub struct EncoderProcessor {
    tokenizer: PlainTokenizer,
    /// Around one text if the model embeds, and around two if it reranks.
    frame: Frame,
    asks_question: bool,
    prompts: BTreeMap<String, String>,
    default_prompt: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum EmbedInput {
    Text(String),
    /// Taken as they are, with no prompt and no special tokens added.
    Tokens(Vec<TokenId>),
}

/// One for each input, in order.
type Inputs = Vec<Result<EncoderInput, PromptError>>;

impl EncoderProcessor {
    pub fn load(folder: &Path, task: EncoderTask) -> Result<Self, LoadError> {
        let checkpoint = Checkpoint::open(folder)?;
        let lowercases = read_json(&folder.join("sentence_bert_config.json"))?["do_lower_case"] == true;
        let file = folder.join("tokenizer.json");
        let mut tokenizer = PlainTokenizer::load(&file, lowercases)?;
        let asks_question = task == EncoderTask::Rerank && checkpoint.config["model_type"] == "qwen3";
        let frame = if asks_question {
            let template = checkpoint.chat_template("default")?.unwrap_or_default();
            if ["\"document\"", "'document'"].iter().any(|role| template.contains(role)) && !template.contains(QUESTION)
            {
                return Err(LoadError::new(folder, "its chat template asks another question than Qwen3-Reranker's"));
            }
            let before = format!("<|im_start|>system\n{QUESTION} {ANSWERS}<|im_end|>\n<|im_start|>user\n");
            tokenizer.frame_of_text(&before, "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n")
        } else {
            tokenizer.frame(task == EncoderTask::Rerank)
        };
        let frame = frame.map_err(|error| LoadError::new(&file, error))?;

        let settings = read_json(&folder.join("config_sentence_transformers.json"))?;
        let prompts = settings["prompts"].as_object().into_iter().flatten();
        let prompts: BTreeMap<String, String> =
            prompts.map(|(name, text)| (name.clone(), text.as_str().unwrap_or_default().into())).collect();
        let default_prompt = settings["default_prompt_name"].as_str().and_then(|name| prompts.get(name)).cloned();
        Ok(Self { tokenizer, frame, asks_question, prompts, default_prompt })
    }

    /// The checkpoint's prompts, by name.
    pub fn prompts(&self) -> &BTreeMap<String, String> {
        &self.prompts
    }

    /// `prompt` goes before each text, in place of the checkpoint's default. Truncation cuts a text's end.
    pub fn embed_inputs(&self, inputs: &[EmbedInput], prompt: Option<&str>, limit: Limit<'_>) -> Inputs {
        let prompt = prompt.or(self.default_prompt.as_deref()).unwrap_or_default();
        let Frame { before, after, .. } = &self.frame;
        let prompt_tokens = match prompt {
            "" => Ok(0),
            _ => self.tokenizer.read(prompt, "", limit).map(|prompt| before.len() + prompt.tokens.len()),
        };
        let nothing = Opening::default();
        let prepare = |input: &EmbedInput| match input {
            EmbedInput::Tokens(tokens) => {
                let closing = if tokens.ends_with(after) { &after[..] } else { &[] };
                let own = Opening::whole(tokens[..tokens.len() - closing.len()].to_vec());
                let [kept, _] = fit([&own, &nothing], closing.len(), limit)?;
                Ok(EncoderInput { tokens: [kept, closing].concat(), ..EncoderInput::default() })
            }
            EmbedInput::Text(text) => {
                let text = self.tokenizer.read(prompt, text, limit)?;
                let [kept, _] = fit([&text, &nothing], self.frame.len(), limit)?;
                let tokens = [before, kept, after].concat();
                Ok(EncoderInput { tokens, second_segment: None, prompt_tokens: prompt_tokens.clone()? })
            }
        };
        inputs.maybe_par_iter_cond(inputs.len() > 1).map(prepare).collect()
    }

    /// Each document is first cut to `document_tokens`. Truncation then cuts the end of the longer text of a pair.
    pub fn rerank_inputs(
        &self,
        query: &str,
        documents: &[String],
        instruction: Option<&str>,
        document_tokens: Option<usize>,
        limit: Limit<'_>,
    ) -> Result<Inputs, PromptError> {
        let instruction = instruction.or(self.default_prompt.as_deref());
        let (query, label) = if self.asks_question {
            let prompt = format!("<Instruct>: {}\n<Query>: ", instruction.unwrap_or(USUAL_INSTRUCTION));
            (self.tokenizer.read(&prompt, &format!("{query}\n"), limit)?, "<Document>: ")
        } else {
            (self.tokenizer.read(instruction.unwrap_or_default(), query, limit)?, "")
        };
        let label_tokens = self.tokenizer.read(label.trim_end(), "", limit)?.tokens.len();
        let Frame { before, between, after, has_segments } = &self.frame;
        let prepare = |document: &String| {
            let mut document = self.tokenizer.read(label, document, limit)?;
            if let Some(most) = document_tokens {
                document.truncate(most.saturating_add(label_tokens));
            }
            let [first, second] = fit([&query, &document], self.frame.len(), limit)?;
            let second_segment = has_segments.then_some(before.len() + first.len() + between.len());
            let tokens = [before, first, between, second, after].concat();
            Ok(EncoderInput { tokens, second_segment, prompt_tokens: 0 })
        };
        Ok(documents.maybe_par_iter_cond(documents.len() > 1).map(prepare).collect())
    }
}

/// What is kept of two texts beside `special` tokens, by the rule that transformers calls `longest_first`.
fn fit<'a>(texts: [&'a Opening; 2], special: usize, limit: Limit<'_>) -> Result<[&'a [TokenId]; 2], PromptError> {
    let most = limit.tokens.unwrap_or(usize::MAX);
    let [first, second] = texts.map(|text| text.count);
    let exact = texts.iter().all(|text| text.is_whole());
    let tokens = special + first + second;
    if (tokens > most || !exact) && (!limit.truncate || special >= most) {
        return Err(PromptError::TooLong { tokens, limit: most, exact });
    }
    let room = most - special;
    let shorter = first.min(second).min(room / 2);
    let lengths = if first > second { [room - shorter, shorter] } else { [shorter, room - shorter] };
    Ok([0, 1].map(|index| &texts[index].tokens[..lengths[index].min(texts[index].tokens.len())]))
}
