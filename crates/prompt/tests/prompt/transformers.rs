//! Comparisons with transformers itself. They need `TAILRACE_TEST_PYTHON`: a Python that has transformers, trl, torch,
//! torchvision, pillow and mistral-common. `TAILRACE_TEST_VISION_MODEL` may name a real checkpoint to cover as well.

use std::{
    env,
    ffi::OsStr,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::{Value, json};
use tailrace_prompt::{Chat, Detail, Ending, Image, Message, Options, Part, Processor, Role, Rules, Tool, ToolCall};

use crate::{
    support::{Reply, encode, prepare, tool, write},
    turns::history,
};

fn run_python<'a>(script: &str, arguments: impl IntoIterator<Item = &'a OsStr>) {
    let python = env::var_os("TAILRACE_TEST_PYTHON").expect("set TAILRACE_TEST_PYTHON to a Python interpreter");
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/templates").join(script);
    assert!(Command::new(python).arg(script).args(arguments).status().unwrap().success());
}

fn read_json(path: PathBuf) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> Option<String> {
    value.as_str().map(str::to_owned)
}

fn to_message(message: &Value) -> Message {
    let image = || Part::Image(Image { bytes: [].into(), detail: Detail::High });
    let parts = items(&message["content"]).map(|part| text(&part["text"]).map_or_else(image, Part::Text));
    let to_call = |call: &Value| ToolCall {
        id: text(&call["id"]).unwrap(),
        name: text(&call["function"]["name"]).unwrap(),
        arguments: call["function"]["arguments"].to_string(),
    };
    Message {
        source_index: None,
        role: match message["role"].as_str().unwrap() {
            "system" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            _ => Role::Tool,
        },
        content: parts.chain(text(&message["content"]).map(Part::Text)).collect(),
        name: text(&message["name"]),
        reasoning: text(&message["reasoning_content"]),
        tool_calls: items(&message["tool_calls"]).map(to_call).collect(),
        tool_call_id: text(&message["tool_call_id"]),
    }
}

fn to_chat(chat: &Value) -> Chat {
    let to_tool = |tool: &Value| Tool {
        name: text(&tool["function"]["name"]).unwrap(),
        description: text(&tool["function"]["description"]),
        parameters: Some(tool["function"]["parameters"].clone()),
        ..Tool::default()
    };
    Chat {
        messages: items(&chat["messages"]).map(to_message).collect(),
        tools: items(&chat["tools"]).map(to_tool).collect(),
        template_kwargs: chat["kwargs"].as_object().cloned().unwrap_or_default(),
        hide_tools: false,
        reasoning_effort: None,
        ending: match (chat["continue_final_message"] == true, chat["add_generation_prompt"] == false) {
            (true, _) => Ending::Continue,
            (_, true) => Ending::Closed,
            _ => Ending::NewTurn,
        },
    }
}

#[test]
#[ignore = "needs TAILRACE_TEST_PYTHON"]
fn real_templates_render_byte_for_byte() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("renderings.json");
    run_python("renderings.py", [path.as_os_str()]);
    let expected = read_json(path);
    write(folder.path(), &[("tokenizer_config.json", expected["tokens"].clone())]);

    let mut compared = 0;
    let mut faults = Vec::new();
    for template in items(&expected["templates"]) {
        let options = Options { chat_template: text(&template["source"]), ..Options::default() };
        let processor = Processor::load(folder.path(), &options);
        for (name, rendering) in template["renderings"].as_object().unwrap() {
            let Some(wanted) = rendering.as_str() else { continue };
            let rendered = match &processor {
                Ok(processor) => {
                    // Where a template leaves tools out, ours describes them.
                    let chat =
                        Chat { hide_tools: template["shows_tools"] == false, ..to_chat(&expected["chats"][name]) };
                    processor.render(&chat).map_err(|error| error.to_string())
                }
                Err(error) => Err(error.to_string()),
            };
            compared += 1;
            let fault = match rendered {
                Ok(got) if got == wanted => continue,
                Ok(got) => {
                    let same = got.chars().zip(wanted.chars()).take_while(|(a, b)| a == b).count();
                    let near = |text: &str| text.chars().skip(same.saturating_sub(20)).take(70).collect::<String>();
                    format!("{:?} is not {:?}", near(&got), near(wanted))
                }
                Err(error) => error,
            };
            faults.push(format!("{}, {name}: {fault}", template["name"]));
        }
    }
    println!("compared {compared} renderings of {} templates", items(&expected["templates"]).count());
    assert!(compared > 500 && faults.is_empty(), "{} of {compared} differ:\n{}", faults.len(), faults.join("\n"));
}

#[test]
#[ignore = "needs TAILRACE_TEST_PYTHON"]
fn real_templates_take_any_history_and_show_all_of_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("renderings.json");
    run_python("renderings.py", [path.as_os_str()]);
    let expected = read_json(path);
    write(folder.path(), &[("tokenizer_config.json", expected["tokens"].clone())]);
    let histories = "dduu dusuuu sus susausucrs sucru suprrucr ucu ucau uaau ueu au scr sru uaru utcrtcr ucrcrau s";
    let tools = vec![tool("f", json!({"type": "object", "properties": {"a": {"type": "string", "description": "a"}}}))];

    let mut faults = Vec::new();
    let usable = |template: &&Value| template["renderings"]["one message"].is_string();
    for template in items(&expected["templates"]).filter(usable) {
        let options = Options { chat_template: text(&template["source"]), ..Options::default() };
        let processor = Processor::load(folder.path(), &options).unwrap();
        for letters in histories.split(' ') {
            let rendered = processor.render(&Chat { tools: tools.clone(), ..history(letters) });
            let shown = |(place, letter)| {
                letter == 'e' || rendered.as_ref().is_ok_and(|text| text.contains(&format!("#{place}#")))
            };
            if !letters.chars().enumerate().all(shown) {
                faults.push(format!("{}, {letters}: {:?}", template["name"], rendered.err()));
            }
        }
    }
    assert!(faults.is_empty(), "{} lose something:\n{}", faults.len(), faults.join("\n"));
}

#[test]
#[ignore = "needs TAILRACE_TEST_PYTHON"]
fn real_templates_parse_their_own_calls() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("calls.json");
    run_python("own_calls.py", [path.as_os_str()]);
    let expected = read_json(path);
    write(folder.path(), &[]);
    let chat = to_chat(&expected["chat"]);

    let mut unread = Vec::new();
    let mut wrong_warnings = Vec::new();
    for template in items(&expected["templates"]) {
        let options = Options { chat_template: text(&template["source"]), ..Options::default() };
        let processor = Processor::load(folder.path(), &options).unwrap();
        let mut parser =
            processor.chat_parser(&prepare(&processor, &chat).reply, &Rules::default(), &Default::default());
        let reply = Reply::read(&mut parser, &encode(&processor, template["reply"].as_str().unwrap()));
        let is_read = matches!(&reply.calls[..], [(name, arguments)]
            if *name == chat.tools[0].name && arguments.parse::<Value>().is_ok_and(|read| read == expected["arguments"]));
        if !is_read {
            unread.push(format!("{}: {reply:?}", template["name"]));
        }
        if processor.has_unreadable_calls() == is_read {
            wrong_warnings.push(&template["name"]);
        }
    }
    let all = items(&expected["templates"]).count();
    println!("{} of {all} templates parse their own call; not these:\n{}", all - unread.len(), unread.join("\n"));
    assert!(all > 100 && unread.len() * 20 <= all);
    assert!(wrong_warnings.is_empty(), "the warning is false, or missing, for {wrong_warnings:?}");
}

#[test]
#[ignore = "needs TAILRACE_TEST_PYTHON"]
fn tekken_gives_the_tokens_of_mistral_common() {
    let folder = tempfile::tempdir().unwrap();
    run_python("tekken.py", [folder.path().as_os_str()]);
    let cases = read_json(folder.path().join("cases.json"));
    assert_eq!(items(&cases).count(), 4);
    for case in items(&cases) {
        let processor = Processor::load(case["folder"].as_str().unwrap().as_ref(), &Options::default()).unwrap();
        assert_eq!(processor.vocab_size(), case["size"]);
        assert!(!processor.has_unreadable_calls());
        for sample in items(&case["texts"]) {
            let text = sample["text"].as_str().unwrap();
            let tokens = processor.encode(text, true, None).unwrap();
            assert_eq!(processor.decode(&tokens, true).unwrap(), text);
            assert_eq!(Value::from(tokens), sample["tokens"], "{text:?}");
        }
        for chat in items(&case["chats"]) {
            let tokens = prepare(&processor, &to_chat(chat)).prompt.tokens;
            let wanted: Vec<_> = serde_json::from_value(chat["tokens"].clone()).unwrap();
            assert_eq!(processor.decode(&tokens, false).unwrap(), processor.decode(&wanted, false).unwrap());
            assert_eq!(tokens, wanted, "{}", case["folder"]);
        }
    }
}

#[test]
#[ignore = "needs TAILRACE_TEST_PYTHON"]
fn image_processors_give_the_same_tokens_and_pixels() {
    let folder = tempfile::tempdir().unwrap();
    let real = env::var_os("TAILRACE_TEST_VISION_MODEL");
    run_python("images.py", [folder.path().as_os_str()].into_iter().chain(real.as_deref()));
    for case in items(&read_json(folder.path().join("cases.json"))) {
        let stem = case["stem"].as_str().unwrap();
        let processor = Processor::load(case["checkpoint"].as_str().unwrap().as_ref(), &Options::default()).unwrap();
        let detail = if case["low"] == true { Detail::Low } else { Detail::High };
        let image = Image { bytes: fs::read(format!("{stem}.png")).unwrap().into(), detail };
        let content = vec![Part::Text("Look: ".into()), Part::Image(image), Part::Text("What is it?".into())];
        let chat = Chat { messages: vec![Message { content, ..Message::default() }], ..Chat::default() };
        let prompt = prepare(&processor, &chat).prompt;

        assert_eq!(Value::from(prompt.tokens.clone()), case["tokens"], "{stem}");
        let sizes: Value = prompt.tiles.iter().map(|tile| vec![tile.width, tile.height]).collect();
        assert_eq!(sizes, case["sizes"], "{stem}");
        let slots = prompt.tiles.iter().flat_map(|tile| tile.slots.iter().cloned().flatten());
        assert!(slots.eq((0..prompt.tokens.len()).filter(|&at| case["placeholder"] == prompt.tokens[at])), "{stem}");

        let wanted = fs::read(format!("{stem}.rgb")).unwrap();
        let pixels = prompt.tiles.iter().flat_map(|tile| tile.rgb.iter());
        let errors: Vec<_> = pixels.zip(&wanted).map(|(a, b)| a.abs_diff(*b)).filter(|&error| error > 0).collect();
        let worst = errors.iter().copied().max().unwrap_or(0);
        println!("{stem}: {} of {} values differ, by {worst} at most", errors.len(), wanted.len());
        assert!(worst <= 1 && errors.len() * 100 <= wanted.len(), "{stem}");
    }
}

#[test]
#[ignore = "needs TAILRACE_TEST_PYTHON"]
fn image_files_decode_as_in_pillow() {
    let folder = tempfile::tempdir().unwrap();
    run_python("image_files.py", [folder.path().as_os_str()]);
    let processor = Processor::load(folder.path(), &Options::default()).unwrap();
    let files: Vec<_> = fs::read_dir(folder.path().join("files")).unwrap().map(Result::unwrap).collect();
    assert!(!files.is_empty());
    for file in files {
        let name = file.file_name().into_string().unwrap();
        let content = vec![Part::Image(Image { bytes: fs::read(file.path()).unwrap().into(), detail: Detail::High })];
        let chat = Chat { messages: vec![Message { content, ..Message::default() }], ..Chat::default() };
        let pixels = &prepare(&processor, &chat).prompt.tiles[0].rgb;
        let wanted = fs::read(folder.path().join(format!("{name}.rgb"))).unwrap();
        assert_eq!(pixels.len(), wanted.len(), "{name}");
        let worst = pixels.iter().zip(&wanted).map(|(a, b)| a.abs_diff(*b)).max().unwrap();
        println!("{name}: within {worst}");
        // JPEG leaves the rounding of its transform and of its colours to the decoder.
        assert!(worst <= if name.ends_with(".jpg") { 2 } else { 0 }, "{name} differs by {worst}");
    }
}
