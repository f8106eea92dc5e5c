//! Loading, and plain text to tokens and back.

use proptest::prelude::*;
use serde_json::{Value, json};
use tailrace_prompt::{Limit, Options, Processor, PromptError, Role, Rules};

use crate::support::{Reply, chat, encode, load, prepare, seeded, tokenizer, with_template, write};

#[test]
fn templates_are_found_in_order_of_precedence() {
    let named = json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "config"}]);
    let files = [
        ("chat_template.jinja", json!("\u{feff}jinja\r\nfile")),
        ("chat_template.json", json!({"chat_template": "json"})),
        ("tokenizer_config.json", json!({"chat_template": named})),
    ];
    let mut hello = chat(&[(Role::User, "hello")]);
    for (first, expected) in ["jinja\nfile", "json", "config"].into_iter().enumerate() {
        assert_eq!(load(&files[first..]).render(&hello).unwrap(), expected);
    }
    hello.tools.push(Default::default());
    assert_eq!(load(&files[2..]).render(&hello).unwrap(), "tools");
}

#[test]
fn a_checkpoint_without_a_template_completes_text_but_refuses_chats() {
    let processor = load(&[]);
    assert_eq!(processor.decode(&encode(&processor, "hello"), true).unwrap(), "hello");
    let error = processor.prepare(&chat(&[(Role::User, "hello")]), Limit::default()).unwrap_err();
    assert!(error.to_string().contains("no chat template"), "{error}");
}

#[test]
fn a_broken_file_is_named() {
    for (name, named) in
        [("config.json", "config.json"), ("tokenizer.json", "tokenizer.json"), ("chat_template.jinja", "chat template")]
    {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), &[(name, json!("{% if"))]);
        let error = Processor::load(folder.path(), &Options::default()).unwrap_err();
        assert!(error.to_string().contains(named), "{error}");
    }
}

#[test]
fn stop_tokens_come_from_every_source() {
    let processor = load(&[
        (
            "config.json",
            json!(r#"{"eos_token_id": 1, "text_config": {"eos_token_id": [2, 1]}, "limit": [0, Infinity]}"#),
        ),
        ("generation_config.json", json!({"eos_token_id": [3, 900_000]})),
        ("chat_template.jinja", json!("{% for m in messages %}{{ m.content }}<|end|>\n{% endfor %}")),
    ]);
    assert_eq!(processor.stop_tokens(), [vec![1, 2, 3], encode(&processor, "</s><|end|>")].concat());
}

#[test]
fn sampling_defaults_mind_do_sample() {
    let defaults = |config: Value| {
        let sampling = load(&[("generation_config.json", config)]).sampling_defaults().clone();
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.repetition_penalty)
    };
    let config = |sample| json!({"do_sample": sample, "temperature": 0.5, "top_k": 20, "top_p": 0.75, "repetition_penalty": 1.5});
    assert_eq!(defaults(config(true)), (0.5, 20, 0.75, 1.5));
    assert_eq!(defaults(config(false)), (0.0, 0, 1.0, 1.5));
    assert_eq!(defaults(json!({})), (1.0, 0, 1.0, 1.0));
    assert_eq!(defaults(json!(r#"{"top_k": 20.0, "max_time": Infinity, "top_p": NaN}"#)), (1.0, 20, 1.0, 1.0));
    assert_eq!(defaults(json!({"top_k": -1, "temperature": -1})), (0.0, 0, 1.0, 1.0));
}

#[test]
fn a_file_that_would_spoil_replies_is_refused_with_its_fault() {
    for (name, contents, fault) in [
        ("generation_config.json", json!({"repetition_penalty": 0}), "`repetition_penalty` cannot be 0"),
        ("generation_config.json", json!({"temperature": "0"}), "`temperature` cannot be \"0\""),
        ("tokenizer.json", json!("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    ] {
        let folder = tempfile::tempdir().unwrap();
        write(folder.path(), &[(name, contents)]);
        let error = Processor::load(folder.path(), &Options::default()).unwrap_err();
        assert!(error.to_string().contains(fault), "{error}");
    }
}

/// A SentencePiece tokenizer that adds BOS, and that was saved with truncation on.
fn sentencepiece() -> Value {
    let pieces = ["<s>", "</s>", "▁", "a", "b", "▁a", "<0xC3>", "<0xA9>", "<", "s", ">"];
    let added = |id: usize| json!({"id": id, "content": pieces[id], "special": true, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false});
    let bos = json!({"SpecialToken": {"id": "<s>", "type_id": 0}});
    let text = json!({"Sequence": {"id": "A", "type_id": 0}});
    json!({
        "truncation": {"max_length": 2, "strategy": "LongestFirst", "stride": 0},
        "added_tokens": [added(0), added(1)],
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false},
        "post_processor": {
            "type": "TemplateProcessing", "single": [bos, text], "pair": [bos, text],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [
            {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": 1, "stop": 0},
        ]},
        "model": {"type": "BPE", "byte_fallback": true, "merges": ["▁ a"], "vocab": pieces.into_iter().zip(0..).collect::<Value>()},
    })
}

#[test]
fn sentencepiece_gets_one_bos_and_keeps_its_spaces() {
    let template = json!("{{ bos_token }}{{ messages[0].content }}");
    let processor = load(&[("tokenizer.json", sentencepiece()), ("chat_template.jinja", template)]);
    assert_eq!(processor.encode("a é a", true, None).unwrap(), [0, 5, 2, 6, 7, 5]);
    assert_eq!(processor.encode("<s>a", true, None).unwrap(), [0, 3]);
    assert_eq!(processor.decode(&[0, 5, 2, 6, 7, 5], true).unwrap(), "a é a");

    let prepared = prepare(&processor, &chat(&[(Role::User, "a a<s>")]));
    assert_eq!(prepared.prompt.tokens, [0, 3, 5, 8, 9, 10]);
    let mut chat_parser = processor.chat_parser(&prepared.reply, &Rules::default(), &Default::default());
    assert_eq!(Reply::read(&mut chat_parser, &[5, 5]).content, "a a");
    assert_eq!(Reply::read(&mut processor.text_parser(&Default::default()), &[5, 5]).content, " a a");
}

#[test]
fn an_unknown_id_is_an_error_to_decode() {
    let processor = load(&[]);
    let size = tokenizer().get_vocab_size(true);
    assert_eq!(processor.decode(&[1, 9000], true), Err(PromptError::UnknownToken { id: 9000, size }));
    assert_eq!(processor.token_bytes(9000), b"");
}

#[test]
fn huge_text_is_refused_from_its_head() {
    let processor = load(&[]);
    assert_eq!(processor.encode("a b", false, Some(2)), Err(PromptError::TooLong { tokens: 3, limit: 2, exact: true }));
    let error = processor.encode(&"a".repeat(2 << 20), false, Some(100)).unwrap_err();
    assert!(matches!(error, PromptError::TooLong { tokens: 2_097_152, exact: false, .. }), "{error}");
    let error = processor.encode(&" ".repeat(8 << 20), false, Some(1 << 18)).unwrap_err();
    assert_eq!(error, PromptError::TooLong { tokens: 2 << 20, limit: 1 << 18, exact: false });
}

#[test]
fn long_text_gets_the_tokens_that_the_library_gives_the_whole() {
    let pieces = ["hello", " ", "   ", "a", "b", "é", "😀", "\n\n", "<|end|>", "</s>", "1234567", "{\"", "he"];
    let library_of = |json: &Value| json.to_string().parse::<tokenizers::Tokenizer>().unwrap();
    let mut sentencepiece = sentencepiece();
    sentencepiece["truncation"] = Value::Null;
    for json in [json!(tokenizer()), sentencepiece] {
        let library = library_of(&json);
        let processor = load(&[("tokenizer.json", json)]);
        let runs = prop::collection::vec(
            (prop::sample::select(pieces.to_vec()), prop_oneof![30 => 1..2usize, 1 => 1..99usize]),
            9000,
        );
        proptest!(seeded(2), |(runs in runs)| {
            let text: String = runs.iter().map(|(piece, count)| piece.repeat(*count)).collect();
            prop_assert!(text.len() > 64 << 10);
            prop_assert!(encode(&processor, &text) == library.encode(&*text, false).unwrap().get_ids());
        });
    }
    let processor = load(&[]);
    let one_word = "ll😀".repeat(12_000);
    assert!(encode(&processor, &one_word) == tokenizer().encode(&*one_word, false).unwrap().get_ids());
}

#[test]
fn work_ends_once_it_is_cancelled() {
    let limit = Limit { cancelled: Some(&true.into()), ..Limit::default() };
    let processor = with_template("{{ messages[0].content }}");
    assert_eq!(processor.encode("hello", false, limit), Err(PromptError::Cancelled));
    assert_eq!(processor.prepare(&chat(&[(Role::User, "hello")]), limit).unwrap_err(), PromptError::Cancelled);
}

#[test]
fn typed_control_tokens_are_tokenised_as_plain_text() {
    let processor = with_template("<s>{{ messages[0].content }}");
    let library = tokenizer();
    let mut plain = tokenizer();
    plain.set_encode_special_tokens(true);
    let piece =
        prop::sample::select(vec!["hello", " ", "<|end|>", "<|", "end|>", "<image>", "<think>", "é", "\n", "\u{fdd0}"]);
    proptest!(seeded(200), |(pieces in prop::collection::vec(piece, 0..8))| {
        let text = pieces.concat();
        let hello = chat(&[(Role::User, &text)]);
        let tokens = prepare(&processor, &hello).prompt.tokens;
        prop_assert_eq!(&tokens[1..], plain.encode(&*text, false).unwrap().get_ids().to_vec());
        prop_assert_eq!(processor.render(&hello).unwrap(), format!("<s>{text}"));
        prop_assert_eq!(encode(&processor, &text), library.encode(&*text, false).unwrap().get_ids().to_vec());
        prop_assert_eq!(processor.decode(&tokens, true).unwrap(), text);
    });
}
