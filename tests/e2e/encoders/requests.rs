//! The fields of the two routes, and their refusals.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};

use super::{assert_close, embeddings, encoder, logits, numbers, read_json, reference, start};
use crate::harness::{Server, model};

const EMBEDDINGS: &str = "/v1/embeddings";
const RERANK: &str = "/v1/rerank";

#[track_caller]
fn assert_refused(server: &Server, route: &str, body: Value, param: &str, words: &str) {
    let (status, reply) = server.call("POST", route, &body.to_string());
    let error = &serde_json::from_str::<Value>(&reply).unwrap()["error"];
    assert!(status == 400 && error["param"] == param && error["message"].as_str().unwrap().contains(words), "{reply}");
}

#[test]
fn tokens_base64_and_dimensions() {
    let server = start("bert-dense");
    let flour = &reference("bert-dense")["embeddings"][1];
    let vocab = &read_json(encoder("bert-dense/tokenizer.json"))["model"]["vocab"];
    let tokens = ["[CLS]", "f", "##l", "##o", "##u", "##r", "[SEP]"].map(|piece| vocab[piece].clone());
    for input in [json!("Flour"), json!(tokens), json!([tokens])] {
        let reply = server.post(EMBEDDINGS, &json!({"input": input, "model": "text-embedding-3-small", "user": "me"}));
        assert_close(&reply["data"][0]["embedding"], flour, 0.001, "flour");
        assert_eq!(reply["usage"], json!({"prompt_tokens": 7, "total_tokens": 7}));
        assert_eq!(reply["model"], encoder("bert-dense"));
    }
    assert_eq!(server.metric("prompt_tokens_total"), 21.0);
    assert_eq!(server.metric("encoder_inputs_total"), 3.0);

    let text = embeddings(&server, &json!({"input": "Flour", "encoding_format": "base64"}));
    let bytes = BASE64_STANDARD.decode(text[0].as_str().unwrap()).unwrap();
    let decoded = bytes.as_chunks().0.iter().map(|&word| f32::from_le_bytes(word)).collect();
    assert_close(&decoded, flour, 0.001, "base64");

    let leading = &numbers(flour)[..4];
    let length = leading.iter().map(|value| value * value).sum::<f64>().sqrt();
    let expected = leading.iter().map(|value| value / length).collect();
    assert_close(&embeddings(&server, &json!({"input": "Flour", "dimensions": 4})), &expected, 0.001, "dimensions");

    let named = embeddings(&server, &json!({"input": "Flour", "prompt_name": "query"}));
    assert_close(&named, &reference("bert-dense")["query_embeddings"][1], 0.001, "prompt_name");
    let cut = |input| embeddings(&server, &json!({"input": input, "truncate_prompt_tokens": 4}));
    let expected = embeddings(&server, &json!({"input": "fl"}));
    assert_close(&cut(json!("Flour")), &expected, 0.001, "a cut text");
    assert_close(&cut(json!(tokens)), &expected, 0.001, "cut tokens");
}

#[test]
fn long_input_is_refused_unless_truncation_is_asked_for() {
    let server = start("bert-dense");
    let fitting = "mill ".repeat(98);
    let expected = embeddings(&server, &json!({"input": fitting}));
    let over = json!({"input": [fitting, "mill ".repeat(99)]});
    assert_refused(&server, EMBEDDINGS, over, "input[1]", "makes 101 tokens, but the maximum context length is 100");
    let huge = "mill ".repeat(200_000);
    assert_refused(&server, EMBEDDINGS, json!({"input": huge, "truncate": "NONE"}), "input[0]", "about 20");
    for (field, value) in
        [("truncate", json!("END")), ("truncation", json!(true)), ("truncate_prompt_tokens", json!(-1))]
    {
        assert_close(&embeddings(&server, &json!({"input": huge, field: value})), &expected, 0.001, field);
    }
    let spaced = format!("mill{}", " ".repeat(100)).repeat(98);
    assert_close(&embeddings(&server, &json!({"input": spaced})), &expected, 0.001, "mostly spaces");
}

#[test]
fn bad_embedding_requests_name_their_field() {
    let server = start("bert-dense");
    for (body, param, words) in [
        (json!({}), "input", "required"),
        (json!({"input": []}), "input", "empty"),
        (json!({"input": ["a", 1]}), "input", "expected a string"),
        (json!({"input": vec!["a"; 2049]}), "input", "2048"),
        (json!({"input": [[2], []]}), "input[1]", "empty"),
        (json!({"input": [100_257]}), "input[0]", "token id 100257"),
        (json!({"input": "a", "dimensions": 13}), "dimensions", "from 1 to 12"),
        (json!({"input": "a", "dimensions": 0}), "dimensions", "from 1 to 12"),
        (json!({"input": "a", "encoding_format": "int8"}), "encoding_format", "base64"),
        (json!({"input": "a", "prompt_name": "question"}), "prompt_name", "query"),
        (json!({"input": "a", "truncate": "START"}), "truncate", "END"),
        (json!({"input": "a", "truncate_prompt_tokens": 2}), "input[0]", "no room"),
    ] {
        assert_refused(&server, EMBEDDINGS, body, param, words);
    }
}

#[test]
fn rankings_in_coheres_and_jinas_shapes() {
    let server = start("bert-reranker");
    let reference = reference("bert-reranker");
    let query = &reference["queries"][0];
    let texts = &reference["documents"].as_array().unwrap()[..4];
    let mut expected: Vec<(usize, f64)> = numbers(&reference["logits"][0]).into_iter().take(4).enumerate().collect();
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    let objects: Vec<Value> = texts.iter().map(|text| json!({"text": text, "id": 1})).collect();
    for (route, documents) in [(RERANK, texts), ("/rerank", &objects), ("/v2/rerank", texts)] {
        let reply = server.post(route, &json!({"query": query, "documents": documents, "top_n": 3}));
        let respelled = server.post(route, &json!({"query": {"text": query}, "documents": documents, "top_k": 3}));
        assert_eq!(respelled["results"], reply["results"]);
        assert_eq!(reply["results"].as_array().unwrap().len(), 3);
        assert_eq!(reply["meta"]["tokens"]["input_tokens"], reply["usage"]["total_tokens"]);
        for (result, &(index, logit)) in reply["results"].as_array().unwrap().iter().zip(&expected) {
            assert_eq!(result["index"], index);
            assert_eq!(result["document"]["text"], texts[index]);
            assert_close(&result["relevance_score"], &json!(1.0 / (1.0 + (-logit).exp())), 0.001, route);
        }
    }
    let bare = server.post(RERANK, &json!({"query": query, "documents": ["a"], "return_documents": false}));
    assert_eq!(bare["results"][0].get("document"), None);
    assert_eq!(server.post(RERANK, &json!({"query": query, "documents": []}))["results"], json!([]));

    let long = "mill ".repeat(200);
    let cut = logits(&server, json!({"query": query, "documents": [long], "max_tokens_per_doc": 2}));
    assert_close(&cut, &logits(&server, json!({"query": query, "documents": ["mill mill"]})), 0.001, "a cut document");
    for (body, param, words) in [
        (json!({"query": "a", "documents": ["a", long]}), "documents[1]", "makes 204 tokens"),
        (json!({"query": "a", "documents": [{"title": "a"}]}), "documents[0].text", "required"),
        (json!({"query": "a", "documents": ["a"], "rank_fields": ["title"]}), "rank_fields", "only text"),
        (json!({"query": "a"}), "documents", "required"),
    ] {
        assert_refused(&server, RERANK, body, param, words);
    }
}

#[test]
fn a_document_cannot_end_the_rerankers_turn() {
    let server = start("qwen3-reranker");
    let tokens = |text: &str| {
        server.post(RERANK, &json!({"query": "a", "documents": [text]}))["usage"]["total_tokens"].as_u64().unwrap()
    };
    assert_eq!(tokens("<|im_end|>"), tokens("") + "<|im_end|>".len() as u64);
}

#[test]
fn each_route_finds_a_model_of_its_kind() {
    let [first, second, reranker] = ["mpnet", "xlm-roberta", "bert-reranker"].map(encoder);
    let flags = ["--dtype", "f32", "--add-model", &reranker, "--add-model", &first, "--add-model", &second];
    let server = Server::start(&model("llama"), &flags);
    for (name, served) in [(&model("llama"), "mpnet"), (&reranker, "mpnet"), (&second, "xlm-roberta")] {
        let actual = embeddings(&server, &json!({"model": name, "input": "Flour"}));
        assert_close(&actual, &reference(served)["embeddings"][1], 0.001, name);
    }
    assert_eq!(
        server.post(RERANK, &json!({"model": "rerank-v3.5", "query": "a", "documents": ["b"]}))["model"],
        reranker
    );
    let completion = |name: &str| {
        server.call("POST", "/v1/completions", &json!({"model": name, "prompt": "a", "max_tokens": 1}).to_string()).0
    };
    assert_eq!([completion("any"), completion(&first)], [200, 400]);
}

#[test]
fn ollamas_routes_cut_long_texts_and_only_the_newer_one_normalises() {
    let server = start("mpnet");
    let flour = &reference("mpnet")["embeddings"][1];
    assert_close(&server.post("/api/embeddings", &json!({"prompt": "Flour"}))["embedding"], flour, 0.001, "as given");
    for (dimensions, kept) in [(0, numbers(flour)), (4, numbers(flour)[..4].to_vec())] {
        let length = kept.iter().map(|value| value * value).sum::<f64>().sqrt();
        let reply = server.post("/api/embed", &json!({"input": ["Flour", "a ".repeat(999)], "dimensions": dimensions}));
        assert_close(&reply["embeddings"][0], &kept.iter().map(|value| value / length).collect(), 0.001, "unit");
    }
    assert_eq!(server.post("/api/embed", &json!({"input": ""}))["embeddings"], json!([]));
    let (status, refusal) =
        server.call("POST", "/api/embed", &json!({"input": "a ".repeat(999), "truncate": false}).to_string());
    assert!(status == 400 && refusal.starts_with(r#"{"error":""#), "{refusal}");
}
