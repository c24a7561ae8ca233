//! Servers that do what a good one does not.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use super::*;

/// A machine whose S3 server and metadata service are `answer`, which is given a request's head and body.
fn machine(
    changes: &[(&str, &str)],
    mut answer: impl FnMut(&str, Vec<u8>) -> (u32, Vec<u8>) + Send + 'static,
) -> Machine {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let mut serve = move |stream: std::net::TcpStream| {
        let (mut reader, mut head) = (BufReader::new(&stream), String::new());
        while reader.read_line(&mut head)? > 2 {}
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let mut body = vec![0; length.unwrap_or(0)];
        reader.read_exact(&mut body)?;
        let (status, body) = answer(&head, body);
        let fields = "connection: close\r\netag: \"1\"\r\nlast-modified: Thu, 01 Jan 2026 00:00:00 GMT";
        write!(&stream, "HTTP/1.1 {status} Answer\r\n{fields}\r\ncontent-length: {}\r\n\r\n", body.len())?;
        io::Result::Ok((&stream).write_all(&body))
    };
    std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(serve(stream))));
    let variables = [
        ("AWS_ENDPOINT_URL", &*endpoint),
        ("AWS_METADATA_ENDPOINT", &endpoint),
        ("AWS_ACCESS_KEY_ID", "hidden-id"),
        ("AWS_SECRET_ACCESS_KEY", "hidden-secret"),
        ("GPUNAP_S3_KEY", "hidden-key-of-thirty-two-letters"),
    ];
    Machine::new(URL, variables.map(|(name, value)| (name.into(), value.into())).into(), changes)
}

#[test]
fn a_server_that_ignores_conditions_is_refused() {
    let (mut objects, mut is_busy) = (HashMap::new(), false);
    let machine = machine(&[], move |head, body| {
        let path = head.split(' ').nth(1).unwrap().to_owned();
        // It also fails every other request, which is tried again.
        is_busy = !is_busy;
        match objects.get(&path).cloned() {
            _ if is_busy => (503, Vec::new()),
            _ if head.starts_with("PUT") => (200, objects.insert(path, body).map(|_| Vec::new()).unwrap_or_default()),
            _ if path.contains("list-type") => (200, b"<ListBucketResult></ListBucketResult>".into()),
            found => found.map_or((404, Vec::new()), |object| (200, object)),
        }
    });
    refusal(machine.writer(), "does not honour conditional writes");
}

#[test]
fn a_server_that_echoes_credentials_gets_none_into_an_error() {
    let machine = machine(&[("AWS_SESSION_TOKEN", "hidden-token")], |head, _| {
        let message = "hidden-id and hidden-token are unknown";
        (403, format!("<Error><Code>Denied</Code><Message>{message}</Message><Request>{head}</Request></Error>").into())
    });
    let line = refusal(machine.writer(), "Denied: *** and *** are unknown");
    assert!(!line.contains("hidden") && !line.contains("Signature"), "{line}");
}

#[test]
fn missing_credentials_are_named() {
    let machine = machine(&[("AWS_ACCESS_KEY_ID", ""), ("AWS_SECRET_ACCESS_KEY", "")], |_, _| (404, Vec::new()));
    refusal(machine.reader(), "there are no credentials");
    assert_eq!(fs::read_dir(&machine.settings.cache).unwrap().count(), 0);
}
