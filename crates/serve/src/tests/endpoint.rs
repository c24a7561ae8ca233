//! What a client sees.

use hyper::Request;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use super::fake::{Rig, eventually, read, refusal, send};
use crate::board::State;

#[tokio::test]
async fn requests_go_by_name_or_prefix() {
    let rig = Rig::new("", &[("a", 1, ""), ("aliased", 1, "prefix = '/p/'")]).await;
    let (_, body) = read(rig.post("/v1/embeddings?x=%2F", "aliased").await.unwrap()).await;
    assert_eq!((&body["uri"], &body["body"]), (&json!("/v1/embeddings?x=%2F"), &json!(r#"{"model":"own"}"#)));
    let (_, body) = read(rig.post("/p/x?y", "a").await.unwrap()).await;
    assert_eq!(
        (&body["by"], &body["uri"], &body["body"]),
        (&json!("aliased"), &json!("/x?y"), &json!(r#"{"model":"a"}"#))
    );
    assert_eq!(rig.get("/props?model=%61").await.1["by"], "a");
    assert_eq!(refusal(rig.post("/", "../a").await.unwrap()).await, (404, "model_not_found".into()));
    assert_eq!(refusal(send(rig.port, Request::post("/px"), "{").await).await, (400, "missing_model".into()));
    let large = json!({ "input": "x".repeat(1 << 20), "model": "a" }).to_string();
    assert_eq!(read(send(rig.port, Request::post("/"), &large).await).await.1["body"], large);
}

#[tokio::test]
async fn lists_and_probes_wake_nothing() {
    let rig = Rig::new("idle = '0s'", &[("aliased", 1, "prefix = '/p'\nhealth = '/up'")]).await;
    rig.until(0, |slot| matches!(slot.state, State::Parked(_))).await;
    rig.steps();
    for path in ["/health", "/metrics", "/p/health", "/p/up", "/p/v1/models", "/v1/models/aliased"] {
        assert_eq!(rig.get(path).await.0, 200, "{path}");
    }
    let listed = &rig.get("/v1/models").await.1["data"][0];
    assert!(listed["id"] == "aliased" && listed["state"] == "context_kept" && listed["max_model_len"] == 7, "{listed}");
    assert_eq!((rig.get("/v1/models/b").await.0, rig.steps()), (404, vec![]));
}

#[tokio::test]
async fn the_key_guards_all_but_health_and_goes_no_further() {
    let rig = Rig::new("api_key = 'secret'", &[("a", 1, "prefix = '/a'")]).await;
    for path in ["/metrics", "/v1/models", "/a/x", "/a/health"] {
        assert_eq!(rig.get(path).await.0, 401, "{path}");
    }
    assert_eq!(rig.get("/health").await.0, 200);
    for (name, value, status) in [
        ("authorization", "Bearer secret", 200),
        ("authorization", "bearer secret", 200),
        ("x-api-key", "secret", 200),
        ("authorization", "Bearer secre", 401),
        ("authorization", "secret", 401),
    ] {
        let answer = read(send(rig.port, Request::get("/a/x").header(name, value), "").await).await;
        assert!(answer.0 == status && answer.1["key"] != true, "{value}: {answer:?}");
    }
}

#[tokio::test]
async fn a_body_past_the_limit_is_refused_before_it_is_read() {
    let rig = Rig::new("max_body = '16B'", &[("a", 1, "prefix = '/a'")]).await;
    assert_eq!(send(rig.port, Request::post("/a"), &"x".repeat(16)).await.status(), 200);
    let chunks = format!("transfer-encoding: chunked\r\n\r\n{}", "9\r\n123456789\r\n".repeat(2));
    for rest in ["content-length: 17\r\n\r\n", "content-length: 999999999999\r\n\r\n", &chunks] {
        let (mut stream, mut line) = (TcpStream::connect(("127.0.0.1", rig.port)).await.unwrap(), [0; 12]);
        stream.write_all(format!("POST /a HTTP/1.1\r\n{rest}").as_bytes()).await.unwrap();
        stream.read_exact(&mut line).await.unwrap();
        assert_eq!(&line, b"HTTP/1.1 413");
    }
}

#[tokio::test]
async fn a_client_that_leaves_cancels_its_request() {
    let rig = Rig::new("", &[("a", 1, "")]).await;
    let (stream, hanging) = (rig.post("/hold", "a").await.unwrap(), rig.post("/hang", "a"));
    eventually("both have arrived", || rig.fake.jobs.lock()[0].open_streams() == 2).await;
    drop(stream);
    hanging.abort();
    eventually("the server has lost both", || rig.fake.jobs.lock()[0].open_streams() == 0).await;
    rig.until(0, |slot| slot.in_flight == 0).await;
}

#[tokio::test]
async fn a_websocket_passes_and_counts_as_in_flight() {
    let rig = Rig::new("", &[("a", 1, "")]).await;
    let request = Request::get("/socket?model=a").header("connection", "Upgrade").header("upgrade", "websocket");
    let upgraded = hyper::upgrade::on(send(rig.port, request, "").await).await.unwrap();
    let mut socket = hyper_util::rt::TokioIo::new(upgraded);
    socket.write_u8(7).await.unwrap();
    assert_eq!((socket.read_u8().await.unwrap(), rig.board.with(|slots| slots[0].in_flight)), (7, 1));
    drop(socket);
    rig.until(0, |slot| slot.in_flight == 0).await;
}
