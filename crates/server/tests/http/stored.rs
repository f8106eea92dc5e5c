//! Stored responses.

use reqwest::Method;
use serde_json::{Value, json};
use tailrace_engine::{
    SampleRow,
    testing::{Gate, Next},
};

use crate::{
    harness::{Reply, Server, Setup, eventually, joined, merged, say},
    tools::{HISTORY, schema},
};

const PATH: &str = "/v1/responses";
const ONE_CALL: &str = "Hm.</think>On it.<tool_call>\n{\"name\": \"add\", \"arguments\": {\"a\": 1}}\n</tool_call>";

fn address(response: &Value) -> String {
    format!("{PATH}/{}", response["id"].as_str().unwrap())
}

fn reference(item: &Value) -> Value {
    json!({"type": "item_reference", "id": item["id"]})
}

async fn follow(server: &Server, previous: &Value, input: Value) -> Reply {
    server.post(PATH, json!({"previous_response_id": previous["id"], "input": input})).await
}

#[tokio::test]
async fn a_previous_response_and_references_give_the_prompt_of_the_whole_history() {
    let server = Setup::saying(ONE_CALL).start().await;
    let tools = json!([{"type": "function", "name": "add", "parameters": schema()}]);
    let request = json!({"input": "Hi", "instructions": "Rules", "tools": tools, "reasoning": {"effort": "high"}});
    let streamed = server.post(PATH, merged(request.clone(), json!({"stream": true}))).await.events();
    for first in [server.post(PATH, request).await.json(), streamed.last().unwrap()["response"].clone()] {
        assert_eq!(first["store"], true);
        assert_eq!(server.get(&address(&first)).await.json(), first);
        let [thought, text, call] = first["output"].as_array().unwrap().as_slice() else { panic!("{first}") };
        let result = json!({"type": "function_call_output", "call_id": call["call_id"], "output": "2"});
        let expected = format!("{HISTORY}<|start|>assistant\n");

        let second = follow(&server, &first, json!([result])).await.json();
        assert_eq!((server.last_prompt(), &second["previous_response_id"]), (expected.clone(), &first["id"]));
        let counted = json!({"previous_response_id": first["id"], "input": [result]});
        let count = server.post("/v1/responses/input_tokens", counted).await.json();
        assert_eq!(count["input_tokens"], second["usage"]["input_tokens"]);

        let question = json!({"role": "user", "content": "Hi"});
        let input = json!([question, reference(thought), {"id": text["id"]}, reference(call), result]);
        server.post(PATH, json!({"input": input})).await.json();
        assert_eq!(server.last_prompt(), expected);
    }
}

#[tokio::test]
async fn a_response_is_listed_and_deleted_and_its_successor_lives_on() {
    let server = Setup::saying("ok").start().await;
    let first = server.post(PATH, json!({"input": "A"})).await.json();
    let second = follow(&server, &first, json!("B")).await.json();
    let delete = async |response| Reply::to(server.request(Method::DELETE, &address(response))).await;
    assert_eq!(delete(&first).await.json()["deleted"], true);
    assert_eq!(delete(&first).await.error(404)["code"], "response_not_found");
    server.get(&address(&first)).await.error(404);

    let list = async |query: &str| server.get(&format!("{}/input_items?{query}", address(&second))).await;
    let texts = |page: &Value| joined(page["data"].as_array().unwrap(), "/content/0/text");
    assert_eq!(texts(&list("").await.json()), "BokA");
    let page = list("order=asc&limit=2").await.json();
    assert_eq!((texts(&page).as_str(), &page["has_more"]), ("Aok", &json!(true)));
    assert_eq!(texts(&list(&format!("order=asc&after={}", page["last_id"].as_str().unwrap())).await.json()), "B");
    list("limit=0").await.error(400);

    let third = follow(&server, &second, json!("C")).await.json();
    assert_eq!(server.last_prompt().matches("<|start|>user").count(), 3);
    for response in [&second, &third] {
        delete(response).await.json();
    }
    let gone = server.post(PATH, json!({"input": [reference(&first["output"][0])]})).await.error(400);
    assert_eq!(json!([gone["code"], gone["param"]]), json!(["item_not_found", "input[0]"]));
}

#[tokio::test]
async fn the_least_recently_used_expire_and_some_are_never_stored() {
    let server = Setup::saying("ok").with(|setup| setup.server.response_store_bytes = 5000).start().await;
    let create = async |fields| server.post(PATH, merged(json!({"input": "Hi"}), fields)).await.json();
    let used = create(json!({})).await;
    let unused = create(json!({})).await;
    for _ in 0..6 {
        server.get(&address(&used)).await.json();
        create(json!({})).await;
    }
    let unwanted = create(json!({"store": false})).await;
    let too_large = create(json!({"metadata": {"note": "a".repeat(5000)}})).await;
    assert_eq!([&unwanted["store"], &too_large["store"]], [false, false]);
    for response in [unused, unwanted, too_large] {
        let error = follow(&server, &response, json!("More")).await.error(400);
        assert_eq!(error["code"], "previous_response_not_found");
        assert!(error["message"].as_str().unwrap().contains("expired"));
    }
    follow(&server, &used, json!("More")).await.json();
}

#[tokio::test]
async fn a_reply_that_the_client_stopped_can_be_referred_to() {
    let gate = Gate::default();
    let held = gate.clone();
    let script = move |row: &SampleRow<'_>| match row.generated.len() {
        2 => Next::Stall(held.clone(), b'c'.into()),
        _ => say("abc", row),
    };
    let server = Setup::scripted(script).start().await;
    let mut stream = server.open(PATH, json!({"input": "Hi", "stream": true})).await;
    let mut text = String::new();
    while !text.contains("output_text.delta") {
        text += str::from_utf8(&stream.chunk().await.unwrap().unwrap()).unwrap();
    }
    let created = text.lines().find_map(|line| line.strip_prefix("data: ")).unwrap();
    let response = serde_json::from_str::<Value>(created).unwrap()["response"].take();
    assert_eq!(follow(&server, &response, json!("More")).await.error(400)["param"], "previous_response_id");
    drop(stream);
    eventually(async || server.get(&address(&response)).await.json()["status"] == "cancelled").await;
    gate.open();
    let item = reference(&server.get(&address(&response)).await.json()["output"][0]);
    let input = json!([{"role": "user", "content": "Hi"}, item, {"role": "user", "content": "More"}]);
    server.post(PATH, json!({"input": input, "max_output_tokens": 1})).await.json();
    assert!(server.last_prompt().contains("assistant\na"));
}
