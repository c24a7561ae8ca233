//! What the library of protocol version 1 sends and reads. Snapshots of format 1 bring that library back, so these
//! texts never change: today's types have to fit them.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::{Hello, job, keeper, socket};

/// Whether `new` has all that `old` has. The old library ignores further fields.
fn covers(new: &Value, old: &Value) -> bool {
    match (new, old) {
        (Value::Object(new), Value::Object(old)) => {
            old.iter().all(|(name, old)| new.get(name).is_some_and(|new| covers(new, old)))
        }
        (Value::Array(new), Value::Array(old)) => {
            new.len() == old.len() && new.iter().zip(old).all(|(new, old)| covers(new, old))
        }
        _ => new == old,
    }
}

#[track_caller]
fn fits<T: Serialize + DeserializeOwned>(old: Value) -> T {
    let read: T = serde_json::from_value(old.clone()).unwrap_or_else(|error| panic!("{old}: {error}"));
    assert!(covers(&json!(read), &old), "{old} has become {}", json!(read));
    read
}

fn save() -> Value {
    let items = json!([{ "id": 1, "size": 2097152, "forecast": [{ "start": 0, "end": 2 }] }]);
    json!({ "gpu": "GPU-1", "seed": [1, 2, 3, 4, 5, 6, 7, 8], "generation": 3, "method": "scan_forecast", "items": items })
}

fn transfer() -> Value {
    json!({ "tracked_bytes": 9, "moved_bytes": 4, "zero_bytes": 3, "unchanged_bytes": 2, "host_bytes": 8, "seconds": 0.5 })
}

#[test]
fn requests_to_a_process() {
    let attach = json!({
        "descriptors": 2, "generation": 3, "restored": true, "room_checked": true, "device_map": [["a", "b"]], "keeper": "k"
    });
    let with_fields = [
        json!({ "pause": { "timeout_ms": 5 } }),
        json!({ "suspend": { "full": true, "check": true, "piecemeal": true, "hand_off": true } }),
        json!({ "resume": { "check": true, "drop_cache": true, "force": true, "room_checked": true } }),
        json!({ "enter": { "reserve": 7 } }),
        json!({ "unpark": attach }),
        json!({ "lock": { "timeout_ms": 5 } }),
    ];
    let plain = ["status", "explain", "withdraw", "reshare", "proceed", "export", "park"].map(Value::from);
    with_fields.into_iter().chain(plain).for_each(|request| _ = fits::<job::Request>(request));
}

#[test]
fn answers_of_a_process() {
    let needs =
        json!([{ "gpu": "g", "model": "m", "tracked_bytes": 1, "driver_bytes": 2, "stack_bytes": 3, "kept": true }]);
    let report = json!({ "transfer": transfer(), "keeper": true, "phases": [{ "name": "map", "seconds": 0.25 }] });
    let status: job::Status = fits(json!({
        "state": "snapshotting", "tracked_bytes": 1, "needs": needs, "sharing": { "own_pid": 4, "peers": [5] },
        "blockers": [{ "kind": "unsupported", "message": "no" }], "keeper": "k",
        "driver": { "version": 13000, "simulated": true, "path": "p", "environment": [["A", "b"]] },
    }));
    assert!(status.hello == Hello::default() && status.hello.check().is_ok());
    fits::<job::Paused>(json!({ "own_pid": 4, "peers": [5] }));
    fits::<job::Exported>(json!({ "orders": [save()], "generation": 3, "doorbell": 9 }));
    fits::<job::Detached>(json!({ "report": report, "needs": needs }));
}

#[test]
fn the_talk_with_a_keeper() {
    for request in [
        json!({ "prepare": { "gpu": "g", "bytes": 1 } }),
        json!({ "save": { "pid": null, "order": save(), "piecemeal": true } }),
        json!({ "load": { "order": save(), "headroom": 1, "reserve": 2, "check": true } }),
        json!("forget"),
    ] {
        fits::<keeper::Request>(request);
    }
    for event in [json!({ "progress": 1 }), json!({ "saved": 2 }), json!("buffers"), json!({ "done": transfer() })] {
        fits::<keeper::Event>(event);
    }
}

#[test]
fn names() {
    assert_eq!([socket::DETACHED_THREAD, socket::LOCKED_THREAD], ["gpunap-parked", "gpunap-locked"]);
    assert_eq!((gpunap_os::threads::THREAD_NAME, keeper::VARIABLE), ("gpunap-worker", "GPUNAP_KEEPER"));
    let _listener = socket::listen_as_job().unwrap();
    let prefix = format!("gpunap/job/{}/", std::process::id());
    assert!(socket::job_names().iter().any(|(_, name)| name.starts_with(&prefix)));
}
