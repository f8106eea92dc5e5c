//! Whatever a client keeps in its history is shown, noted or skipped, and never refused.

use reqwest::Method;
use serde_json::{Value, json};

use crate::{
    harness::{CHAT, Reply, Server, Setup, merged},
    images::{PIXEL, SLOTS},
};

const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

fn user(content: impl Into<Value>) -> Value {
    json!({"role": "user", "content": content.into()})
}

fn image_block() -> Value {
    json!({"type": "image", "source": {"type": "base64", "data": PIXEL}})
}

fn round_trip(result: Value) -> [Value; 2] {
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "f", "input": {}}]});
    [call, user(json!([{"type": "tool_result", "tool_use_id": "c", "content": [result]}]))]
}

async fn prompt(server: &Server, path: &str, body: Value) -> String {
    server.post(path, body).await.json();
    server.last_prompt()
}

#[tokio::test]
async fn a_past_call_may_have_null_fields_or_no_name() {
    let server = Setup::saying("").start().await;
    let shown = async |calls: Value| {
        let messages = json!([user("a"), {"role": "assistant", "content": "b", "tool_calls": calls}, user("c")]);
        prompt(&server, CHAT, json!({"messages": messages})).await
    };
    let function = json!({"name": "add", "arguments": "{}"});
    let plain = shown(json!([{"id": "1", "function": function}])).await;
    assert_ne!(plain, shown(json!([])).await);
    let calls = json!([{"id": "1", "function": function, "custom": null}, {"id": "2", "function": {"name": null}}]);
    assert_eq!(shown(calls).await, plain);
}

#[tokio::test]
async fn every_block_of_the_messages_api_is_taken() {
    let server = Setup::saying("").start().await;
    let text = json!({"type": "text", "text": "inner"});
    let pdf =
        json!({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "SECRET"}});
    let hosted = |kind: &str, content: Value| json!({"type": kind, "tool_use_id": "s", "content": content});
    for (block, shown) in [
        (json!({"type": "tool_reference", "tool_name": "fetch"}), "[The tool fetch is available.]"),
        (json!({"type": "search_result", "title": "T", "source": "S", "content": [text]}), "T\nS\ninner"),
        (json!({"type": "document", "title": "T", "source": {"type": "content", "content": [text]}}), "T\ninner"),
        (pdf.clone(), "[Left out: a PDF, because this model cannot read it.]"),
        (json!({"type": "image", "source": {"type": "file", "file_id": "f"}}), "[Left out: a stored file"),
        (
            json!({"type": "image", "source": {"type": "base64", "data": "AAAA"}}),
            "[Left out: an image, because it could not",
        ),
        (
            json!({"type": "image", "source": {"type": "url", "url": "file.png"}}),
            "[Left out: an image, because it could not",
        ),
        (json!({"type": "browser_state", "tabs": [{"title": "T"}]}), r#"[browser_state: {"tabs":[{"title":"T"}]}]"#),
        (
            json!({"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "Q"}}),
            r#""query":"Q""#,
        ),
        (
            json!({"type": "mcp_tool_use", "id": "s", "name": "n", "server_name": "m", "input": {}}),
            r#""server_name":"m""#,
        ),
        (hosted("web_search_tool_result", json!([{"title": "T", "encrypted_content": "SECRET"}])), r#""title":"T""#),
        (hosted("web_fetch_tool_result", json!({"url": "U", "content": pdf})), r#""url":"U""#),
        (hosted("code_execution_tool_result", json!({"stdout": "O"})), r#""stdout":"O""#),
        (hosted("bash_code_execution_tool_result", json!({"stdout": "O"})), r#""stdout":"O""#),
        (hosted("text_editor_code_execution_tool_result", json!({"content": "O"})), r#""content":"O""#),
        (hosted("tool_search_tool_result", json!({"tool_references": []})), "tool_references"),
        (hosted("advisor_tool_result", json!({"text": "O"})), r#""text":"O""#),
        (hosted("mcp_tool_result", json!("O")), r#""content":"O""#),
        (json!({"type": "mcp_tool_listing", "mcp_server_name": "m", "tools": []}), "mcp_server_name"),
        (json!({"type": "container_upload", "file_id": "f"}), "[Left out: a part of type \"container_upload\""),
        (json!({"type": "invented_later", "content": 7, "source": 7}), "[Left out: a part of type \"invented_later\""),
        (json!({"type": "redacted_thinking", "data": "SECRET"}), ""),
        (json!({"type": "fallback", "to": {"model": "SECRET"}}), ""),
    ] {
        let [call, result] = round_trip(block.clone());
        let said = json!({"role": "assistant", "content": [block]});
        for middle in [[call, result], [said.clone(), user("Go")], [user(json!([block])), user("Go")]] {
            let text = prompt(&server, MESSAGES, json!({"messages": [user("Hi"), middle[0], middle[1]]})).await;
            assert!(text.contains(shown) && !text.contains("SECRET"), "{block}: {text}");
        }
    }
}

#[tokio::test]
async fn blocks_can_change_the_tools_and_replace_the_past() {
    let server = Setup::saying("").start().await;
    let changes = json!([{"type": "tool_addition", "tool": {"type": "tool_definition", "definition": {"name": "new"}}},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}]);
    let messages = json!([user(json!([image_block()])),
        {"role": "assistant", "content": [{"type": "compaction", "content": "Sum"}, {"type": "text", "text": "So"}]},
        {"role": "system", "content": changes}, {"role": "system", "content": "Brief", "clear_at": "next_user_message"},
        {"role": "system", "output_config": {"effort": "low"}}, user("Go")]);
    let text =
        prompt(&server, MESSAGES, json!({"system": "Rules", "messages": messages, "tools": [{"name": "old"}]})).await;
    let turns = "<|start|>system\nRules<|end|><|start|>user\n[The conversation so far]\nSum<|end|>\
        <|start|>assistant\nSo<|end|><|start|>user\nGo<|end|><|start|>assistant\n";
    assert!(text.ends_with(turns) && text.contains("\"new\"") && !text.contains("\"old\""), "{text}");
}

#[tokio::test]
async fn every_item_of_the_responses_api_is_taken() {
    let server = Setup::saying("").start().await;
    let call =
        |kind: &str, fields| merged(json!({"type": kind, "id": "i", "call_id": "c", "status": "completed"}), fields);
    let hosted = |kind: &str, fields| merged(json!({"type": kind, "id": "i"}), fields);
    let result = |part| call("function_call_output", json!({"output": [part]}));
    let screenshot = json!({"type": "computer_screenshot", "image_url": format!("data:;base64,{PIXEL}")});
    let function = json!({"type": "function", "name": "found"});
    for (item, shown) in [
        (
            call("shell_call", json!({"action": {"commands": ["ls"]}})),
            r#"{"name": "shell", "arguments": {"action": {"commands": ["ls"]}}}"#,
        ),
        (call("shell_call_output", json!({"output": [{"stdout": "O"}]})), r#""stdout":"O""#),
        (call("local_shell_call", json!({"action": {"command": ["ls"]}})), r#""name": "local_shell""#),
        (hosted("local_shell_call_output", json!({"output": "O"})), "tool\nO"),
        (call("apply_patch_call", json!({"operation": {"type": "delete_file"}})), "delete_file"),
        (call("apply_patch_call_output", json!({})), "completed"),
        (call("computer_call", json!({"action": {"type": "click"}})), "click"),
        (call("computer_call_output", json!({"output": screenshot})), SLOTS),
        (call("tool_search_call", json!({"arguments": {"query": "Q"}})), r#""query": "Q""#),
        (call("tool_search_output", json!({"tools": [function, {"type": "mcp"}]})), r#"{"name": "found""#),
        (call("program", json!({"code": "C", "fingerprint": "SECRET"})), r#""code": "C""#),
        (call("program_output", json!({"result": "R"})), r#""result":"R""#),
        (call("clock_call", json!({})), r#""name": "clock""#),
        (call("clock_call_output", json!({"output": "noon"})), "noon"),
        (call("video_read_call", json!({"start_seconds": 1})), "start_seconds"),
        (
            call("video_read_call_output", json!({"output": {"frames": [{"image_url": "data:;base64,SECRET"}]}})),
            "(a file)",
        ),
        (call("video_metadata_call_output", json!({"output": {"width": 9}})), r#""width":9"#),
        (
            hosted("web_search_call", json!({"action": {"query": "Q"}})),
            r#"[web_search_call: {"action":{"query":"Q"}}]"#,
        ),
        (hosted("file_search_call", json!({"queries": ["Q"], "results": [{"text": "R"}]})), r#""text":"R""#),
        (hosted("code_interpreter_call", json!({"code": "C", "outputs": [{"logs": "L"}]})), r#""logs":"L""#),
        (
            hosted("image_generation_call", json!({"result": "SECRET", "revised_prompt": "P"})),
            r#""revised_prompt":"P""#,
        ),
        (hosted("mcp_call", json!({"name": "n", "arguments": "{}", "output": "O"})), r#""output":"O""#),
        (hosted("mcp_list_tools", json!({"tools": [{"name": "n"}]})), r#""name":"n""#),
        (hosted("mcp_approval_request", json!({"name": "n"})), "mcp_approval_request"),
        (hosted("mcp_approval_response", json!({"approve": false})), r#""approve":false"#),
        (hosted("current_time_reminder", json!({"current_time": "noon"})), "noon"),
        (hosted("compaction", json!({"encrypted_content": "SECRET"})), "Earlier turns were compacted"),
        (hosted("reasoning", json!({"summary": [], "encrypted_content": "SECRET"})), ""),
        (hosted("reasoning_deadline", json!({"deadline": "SECRET"})), ""),
        (hosted("compaction_trigger", json!({})), ""),
        (hosted("configuration_update", json!({"reasoning": {"effort": "high"}})), "assistant\n<think>"),
        (hosted("configuration_update", json!({"tools": {"add": [{"definition": function}]}})), r#"{"name": "found""#),
        (
            result(json!({"type": "input_file", "filename": "a.txt", "file_data": "data:text/plain;base64,aGk="})),
            "\"a.txt\"]\nhi",
        ),
        (
            result(json!({"type": "input_file", "filename": "a.pdf", "file_data": "JVBERi0x"})),
            "[Left out: the file \"a.pdf\"",
        ),
        (result(json!({"type": "input_image", "file_id": "f"})), "[Left out: an image"),
        (result(json!({"type": "input_audio", "audio_url": "SECRET"})), "[Left out: a part of type \"input_audio\""),
    ] {
        let text = prompt(&server, RESPONSES, json!({"input": [user("Hi"), item, user("Go")]})).await;
        assert!(text.contains(shown) && !text.contains("SECRET"), "{item}: {text}");
    }
}

#[tokio::test]
async fn every_part_of_a_chat_completion_is_taken() {
    let server = Setup::saying("").start().await;
    let messages = json!([user(json!([{"type": "text", "text": "Add 12"}, {"type": "text", "text": "34"},
            {"type": "input_audio", "input_audio": {}}, {"type": "file", "file": {"file_id": "f"}}])),
        {"role": "assistant", "refusal": "No", "audio": {"id": "a"}}, user("Why"),
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, {"type": "text", "text": "So"}]}, user("Go")]);
    let expected = "<|start|>user\nAdd 12\n34\n[Left out: a part of type \"input_audio\", because this model cannot read it.]\n\
        [Left out: a file, because this model cannot read it.]<|end|><|start|>assistant\nNo<|end|><|start|>user\nWhy<|end|>\
        <|start|>assistant\n<think>Hm</think>So<|end|><|start|>user\nGo<|end|><|start|>assistant\n";
    assert_eq!(prompt(&server, CHAT, json!({"messages": messages})).await, expected);
}

#[tokio::test]
async fn a_text_model_refuses_only_an_image_in_the_question() {
    let server = Setup::saying("").with(|setup| setup.runner.info.takes_images = false).start().await;
    let [call, result] = round_trip(image_block());
    let asking = user(json!([image_block()]));
    let text = prompt(&server, MESSAGES, json!({"messages": [asking, call, result, asking]})).await;
    assert_eq!(text.matches("[Left out: an image, because this model reads only text.]").count(), 3);
    let error =
        server.post(MESSAGES, json!({"messages": [asking, {"role": "system", "content": "s"}]})).await.error(400);
    assert_eq!(error["param"], "messages[0].content[0].source");
}

#[tokio::test]
async fn the_oldest_images_past_the_limit_become_notes() {
    let server = Setup::saying("").with(|setup| setup.generator.max_images = 2).start().await;
    let note = "[Left out: an image, because the chat has too many images.]";
    let order = |text: String| text.replace(note, "_").replace(SLOTS, "#").matches(['_', '#']).collect::<String>();
    let asking = user(json!([image_block()]));
    let mut messages = vec![asking.clone(); 3];
    let error = server.post(MESSAGES, json!({"messages": messages})).await.error(400);
    assert!(error["message"].as_str().unwrap().contains("max_images"), "{error}");
    assert_eq!(order(prompt(&server, MESSAGES, json!({"messages": messages, "truncation": "auto"})).await), "_##");

    messages = [vec![asking], round_trip(image_block()).to_vec(), round_trip(image_block()).to_vec()].concat();
    assert_eq!(order(prompt(&server, MESSAGES, json!({"messages": messages})).await.replace("tool_call", "")), "#_#");
}

#[tokio::test]
async fn the_billing_header_never_reaches_the_model() {
    let server = Setup::saying("").start().await;
    let header = "x-anthropic-billing-header: cc_version=2.1.358.aaa;";
    let blocks = json!([{"type": "text", "text": header}, {"type": "text", "text": "Rules"}]);
    for system in [blocks, json!(format!("{header}\nRules"))] {
        let text = prompt(&server, MESSAGES, json!({"system": system, "messages": [user("Hi")]})).await;
        assert!(text.starts_with("<|start|>system\nRules<|end|>"), "{text}");
    }
}

#[tokio::test]
async fn half_an_emoji_is_read_as_a_replacement_character() {
    let server = Setup::saying("").start().await;
    let body = r#"{"messages": [{"role": "user", "content": "done \ud83c, \uDF89 \ud83c\ud83c\udf89 \\ud83c"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{\"a\": \"\\ud83c\"}"}}]}]}"#;
    Reply::to(server.request(Method::POST, CHAT).body(body)).await.json();
    let text = server.last_prompt();
    assert!(
        text.contains("done \u{fffd}, \u{fffd} \u{fffd}🎉 \\ud83c<") && text.contains("{\"a\": \"\u{fffd}\"}"),
        "{text}"
    );
}
