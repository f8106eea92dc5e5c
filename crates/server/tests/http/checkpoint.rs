//! A checkpoint with no weights, whose token ids are bytes, followed by a few markers.

use std::fs;

use serde_json::{Map, Value, json};
use tailrace_prompt::Processor;

const MARKERS: [&str; 8] = [
    "<|start|>",
    "<|end|>",
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<fim_prefix>",
    "<fim_suffix>",
    "<fim_middle>",
];
pub const END: u32 = 257;
pub const VOCABULARY: usize = 256 + MARKERS.len();

const TEMPLATE: &str = r#"
{%- if tools %}<|start|>tools{{ '\n' }}{% for tool in tools %}{{ tool.function | tojson }}{% endfor %}<|end|>{% endif %}
{%- for message in messages %}
    {%- if message.content == 'forbidden' %}{{ raise_exception('that word is forbidden') }}{% endif %}
    {{- '<|start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}<think>{{ message.reasoning_content }}</think>{% endif %}
    {%- if message.content is string %}{{ message.content }}{% else %}
        {%- for part in message.content or [] %}{{ part.text if part.type == 'text' else '<image>' }}{% endfor %}
    {%- endif %}
    {%- for call in message.tool_calls or [] %}
        {{- '<tool_call>\n{"name": "' + call.function.name + '", "arguments": ' }}
        {{- call.function.arguments | tojson }}{{ '}\n</tool_call>' }}
    {%- endfor %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|start|>assistant{{ '\n' }}{{ prefix or '' }}
    {%- if enable_thinking is true %}<think>{% endif %}
{%- endif %}"#;

pub fn processor() -> Processor {
    let folder = tempfile::tempdir().unwrap();
    let write = |name: &str, content: Value| fs::write(folder.path().join(name), content.to_string()).unwrap();
    write("tokenizer.json", tokenizer());
    write("tokenizer_config.json", json!({"eos_token": "<|end|>", "chat_template": TEMPLATE}));
    write("generation_config.json", json!({"do_sample": true, "temperature": 0.5, "top_p": 0.75, "top_k": 20}));
    write("config.json", json!({"model_type": "idefics3", "vision_config": {"image_size": 16, "patch_size": 4}}));
    write("preprocessor_config.json", json!({"do_image_splitting": false, "size": {"longest_edge": 16}}));
    Processor::load(folder.path(), &tailrace_prompt::Options::default()).unwrap()
}

fn tokenizer() -> Value {
    // Byte-level tokenizers spell unprintable bytes with the characters from U+0100 on.
    let mut spare = '\u{100}'..;
    let mut spell = |byte: u8| match byte {
        b'!'..=b'~' | 0xa1..=0xac | 0xae.. => char::from(byte),
        _ => spare.next().unwrap(),
    };
    let vocab: Map<_, _> = (0..=255).map(|byte| (spell(byte).to_string(), byte.into())).collect();
    let marker = |(text, id): (&&str, u32)| {
        json!({"id": id, "content": text, "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
    };
    let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": true});
    json!({
        "version": "1.0",
        "added_tokens": MARKERS.iter().zip(256..).map(marker).collect::<Vec<_>>(),
        "pre_tokenizer": bytes,
        "decoder": bytes,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

/// The tokens as text, with markers spelled out.
pub fn spell(tokens: &[u32]) -> String {
    let bytes = |&id: &u32| u8::try_from(id).map_or_else(|_| MARKERS[id as usize - 256].into(), |byte| vec![byte]);
    String::from_utf8_lossy(&tokens.iter().flat_map(bytes).collect::<Vec<u8>>()).into_owned()
}
