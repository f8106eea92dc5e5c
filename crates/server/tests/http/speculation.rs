//! Predictions, drafts under a real grammar, and how both are reported.

use std::time::Duration;

use serde_json::{Value, json};
use tailrace_engine::Drafting;

use crate::harness::{Server, Setup};

async fn saying(text: &'static str) -> Server {
    let speculating = |setup: &mut Setup| {
        setup.runner.drafting = Drafting::Lookup;
        setup.runner.step_time = Duration::from_millis(1);
    };
    Setup::saying(text).with(speculating).start().await
}

/// The text, and the accepted and rejected drafts.
async fn ask(server: &Server, fields: Value) -> (String, [u64; 2]) {
    let reply: Value = serde_json::from_str(&server.chat(fields).await.text).unwrap();
    let details = &reply["usage"]["completion_tokens_details"];
    let counts = ["accepted_prediction_tokens", "rejected_prediction_tokens"].map(|key| details[key].as_u64().unwrap());
    (reply["choices"][0]["message"]["content"].as_str().unwrap().into(), counts)
}

#[tokio::test]
async fn a_prediction_is_drafted_from_and_counted() {
    const TEXT: &str = "0123456789ABCDEFG";
    let parts = json!([{"type": "text", "text": "01234"}, {"type": "text", "text": "567#9ABCDEFG"}]);
    for content in [json!("01234567#9ABCDEFG"), parts] {
        let server = saying(TEXT).await;
        let (text, [accepted, rejected]) =
            ask(&server, json!({"prediction": {"type": "content", "content": content}})).await;
        assert!(text == TEXT && accepted >= 5 && rejected > 0, "{text}: {accepted} and {rejected}");
        assert_eq!(server.metric("tailrace_accepted_draft_tokens_total").await, accepted as f64);
        assert_eq!(server.metric("tailrace_draft_tokens_total").await, (accepted + rejected) as f64);
    }
    let server = saying(TEXT).await;
    for useless in [json!(null), json!("text"), json!({"content": 7}), json!({"content": "0".repeat(5000)})] {
        assert_eq!(ask(&server, json!({"prediction": useless})).await, (TEXT.into(), [0, 0]));
    }
}

#[tokio::test]
async fn text_that_a_grammar_forces_is_drafted_and_a_stop_string_still_cuts_it() {
    // The model wants only z, so each other token is the work of its mask.
    let server = saying("zzzzzzzzzzzzzzzzzzzzzzzzzzzz").await;
    let regex = json!({"regex": "0123456789[yz]ABCDEFG"});
    let (text, [accepted, rejected]) = ask(&server, json!({"structured_outputs": regex, "min_tokens": 2})).await;
    assert!(text == "0123456789zABCDEFG" && accepted >= 5 && rejected == 0, "{text}: {accepted} and {rejected}");
    assert_eq!(ask(&server, json!({"structured_outputs": regex, "stop": "67"})).await.0, "012345");
}
