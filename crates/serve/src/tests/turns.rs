//! Who gets the GPU, and when.

use http_body_util::BodyExt;

use super::fake::{Rig, check, eventually, next_text, read, refusal};
use crate::backend::{Backend, Depth};
use crate::board::State;

#[tokio::test]
async fn the_least_recently_used_leaves_by_a_switch() {
    let rig = Rig::new("", &[("a", 5, ""), ("b", 5, ""), ("c", 5, "")]).await;
    assert_eq!(rig.steps(), ["start a", "start b", "park a ContextKept", "start c"]);
    for model in ["b", "a", "b", "c"] {
        rig.ask(model).await;
    }
    assert_eq!(rig.steps(), ["switch c a", "switch a c"]);
}

#[tokio::test]
async fn as_many_leave_as_it_takes() {
    let rig = Rig::new("", &[("big", 7, ""), ("a", 3, ""), ("b", 3, ""), ("c", 3, "")]).await;
    rig.steps();
    rig.ask("big").await;
    assert_eq!(rig.steps(), ["park a ContextKept", "switch b big"]);
}

#[tokio::test]
async fn a_pinned_model_starts_first_and_never_leaves() {
    let rig =
        Rig::new("idle = '0s'", &[("a", 4, "idle = 'never'"), ("b", 4, "idle = 'never'"), ("p", 4, "pinned = true")])
            .await;
    rig.ask("a").await;
    assert_eq!(rig.steps(), ["start p", "start a", "park a ContextKept", "start b", "switch b a"]);
}

#[tokio::test]
async fn an_idle_model_sinks_step_by_step_and_wakes() {
    let rig = Rig::new("idle = '20ms'\noff_gpu_after = '0s'\ndisk_after = '20ms'", &[("a", 5, "")]).await;
    rig.until(0, |slot| slot.state == State::Parked(Depth::OnDisk)).await;
    assert_eq!(rig.steps(), ["start a", "park a ContextKept", "park a OffGpu", "park a OnDisk"]);
    rig.ask("a").await;
    let metrics = rig.get("/metrics").await.1;
    for line in [
        r#"gpunap_serve_wakes_total{model="a",from="on_disk"} 1"#,
        r#"gpunap_serve_wait_seconds_count{model="a"} 1"#,
        r#"gpunap_serve_moved_bytes_total{model="a",direction="in"} 100"#,
        r#"gpunap_serve_requests_total{model="a",status="200"} 1"#,
        r#"gpunap_serve_state{model="a",state="stopped"} 0"#,
    ] {
        assert!(metrics.as_str().unwrap().lines().any(|it| it == line), "{line} is not in {metrics}");
    }
}

#[tokio::test]
async fn a_stream_keeps_its_model_and_neither_starves() {
    let rig = Rig::new("turn = '30ms'", &[("a", 9, ""), ("b", 9, "")]).await;
    let mut stream = rig.post("/hold", "b").await.unwrap().into_body();
    assert_eq!(next_text(&mut stream).await, "data: 1\n\n");
    rig.steps();
    let other = rig.post("/", "a");
    rig.until(1, |slot| slot.is_closed).await;
    let later = rig.post("/", "b");
    rig.until(1, |slot| slot.waited_for().is_some()).await;
    rig.release(1, "data: 2\n\n", false);
    assert_eq!((next_text(&mut stream).await, rig.steps()), ("data: 2\n\n".into(), vec![]));
    rig.release(1, "data: 3\n\n", true);
    check(other, "a").await;
    check(later, "b").await;
    assert_eq!(rig.steps(), ["switch b a", "switch a b"]);
}

#[tokio::test]
async fn a_model_that_fits_passes_one_that_waits() {
    let rig = Rig::new("", &[("small", 1, ""), ("a", 9, ""), ("b", 9, "")]).await;
    let _stream = rig.post("/hold", "b").await.unwrap();
    let _waiting = rig.post("/", "a");
    rig.until(1, |slot| slot.waited_for().is_some()).await;
    rig.ask("small").await;
}

#[tokio::test]
async fn a_closed_model_opens_again_if_the_other_client_leaves() {
    let rig = Rig::new("turn = '0s'", &[("a", 9, ""), ("b", 9, "")]).await;
    let (_stream, other) = (rig.post("/hold", "b").await.unwrap(), rig.post("/", "a"));
    rig.until(1, |slot| slot.is_closed).await;
    rig.steps();
    other.abort();
    rig.ask("b").await;
    assert!(rig.steps().is_empty());
}

#[tokio::test]
async fn waiting_has_limits() {
    let rig = Rig::new("max_waiting = 1\nmax_wait = '1s'", &[("a", 9, ""), ("b", 9, "")]).await;
    let (_stream, first) = (rig.post("/hold", "b").await.unwrap(), rig.post("/", "a"));
    rig.until(0, |slot| slot.waited_for().is_some()).await;
    assert_eq!(refusal(rig.post("/", "a").await.unwrap()).await, (429, "too_many_waiting".into()));
    assert_eq!(refusal(first.await.unwrap()).await, (503, "wait_timeout".into()));
}

#[tokio::test]
async fn a_model_that_cannot_leave_is_no_reason_to_hang() {
    let rig = Rig::new("", &[("a", 9, ""), ("b", 9, "")]).await;
    rig.fake.jobs.lock()[1].refuses = "switch";
    rig.steps();
    rig.ask("a").await;
    assert_eq!(rig.steps(), ["park b ContextKept", "wake a"]);
    rig.fake.jobs.lock()[0].refuses = "switch park";
    assert_eq!(refusal(rig.post("/", "b").await.unwrap()).await, (503, "no_gpu_memory".into()));
    rig.ask("a").await;
}

#[tokio::test]
async fn a_crash_gives_errors_and_a_new_start() {
    let rig = Rig::new("", &[("a", 5, "")]).await;
    let (mut stream, hanging) = (rig.post("/hold", "a").await.unwrap().into_body(), rig.post("/hang", "a"));
    next_text(&mut stream).await;
    eventually("both have arrived", || rig.fake.jobs.lock()[0].open_streams() == 2).await;
    rig.fake.stop(0, false);
    assert_eq!(refusal(hanging.await.unwrap()).await, (502, "model_crashed".into()));
    assert!(next_text(&mut stream).await.starts_with(r#"data: {"error":{"code":"model_crashed""#));
    assert!(stream.frame().await.is_none());
    // Within an event, no error can be added.
    let mut stream = rig.post("/hold", "a").await.unwrap().into_body();
    next_text(&mut stream).await;
    rig.release(0, "data: {\n", false);
    next_text(&mut stream).await;
    rig.fake.stop(0, false);
    assert!(stream.frame().await.unwrap().is_err());
    rig.ask("a").await;
    assert_eq!(rig.steps(), ["start a"; 3]);
}

#[tokio::test]
async fn a_start_that_fails_is_explained_and_tried_again() {
    let rig = Rig::new("", &[("a", 5, "")]).await;
    rig.fake.jobs.lock()[0].refuses = "start";
    rig.fake.stop(0, false);
    eventually("it has ended", || rig.fake.ended(0).is_some()).await;
    rig.until(0, |slot| slot.failed.is_some()).await;
    let (status, body) = read(rig.post("/", "a").await.unwrap()).await;
    assert!(status == 503 && body["error"]["message"].as_str().unwrap().starts_with("a cannot start: it refuses"));
    rig.fake.jobs.lock()[0].refuses = "";
    rig.until(0, |slot| slot.state == State::Awake).await;
    rig.ask("a").await;
}

#[tokio::test]
async fn a_job_that_another_command_has_suspended_wakes() {
    let rig = Rig::new("", &[("a", 5, "")]).await;
    let _stream = rig.post("/hold", "a").await.unwrap();
    rig.fake.jobs.lock()[0].parked = Some(Depth::OffGpu);
    eventually("its stream can go on", || rig.fake.jobs.lock()[0].parked.is_none()).await;
}

#[tokio::test]
async fn the_end_waits_for_streams_and_waiting_requests() {
    let rig = Rig::new("", &[("a", 9, ""), ("b", 9, "")]).await;
    let (stream, waiting) = (rig.post("/hold", "b").await.unwrap(), rig.post("/", "a"));
    rig.until(0, |slot| slot.waited_for().is_some()).await;
    rig.end.send(()).unwrap();
    eventually("it does not listen", || std::net::TcpStream::connect(("127.0.0.1", rig.port)).is_err()).await;
    rig.release(1, "data: 2\n\n", true);
    assert_eq!(read(stream).await.1, "data: 1\n\ndata: 2\n\n");
    check(waiting, "a").await;
    rig.server.await.unwrap();
    assert!(rig.fake.ended(0).and(rig.fake.ended(1)).is_some());
}

#[tokio::test]
async fn requests_that_outlast_the_drain_get_errors() {
    let rig = Rig::new("drain = '10ms'", &[("a", 9, ""), ("b", 9, "")]).await;
    let (stream, waiting) = (rig.post("/hold", "b").await.unwrap(), rig.post("/", "a"));
    rig.until(0, |slot| slot.waited_for().is_some()).await;
    rig.end.send(()).unwrap();
    assert_eq!(refusal(waiting.await.unwrap()).await, (503, "shutting_down".into()));
    assert!(read(stream).await.1.as_str().unwrap().contains("\"error\""));
}
