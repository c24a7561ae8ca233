//! The file of models.

use std::time::Duration;

use crate::Config;

fn parse(text: &str) -> Result<Config, (usize, String)> {
    crate::file::parse(text.as_bytes(), String::new(), "/".as_ref())
}

const MANUAL: &str = include_str!("../../../../docs/serve.md");

#[test]
fn the_manual_s_file_is_read_also_as_windows_saves_it() {
    let text = MANUAL.split("```toml\n").nth(1).unwrap().split("```").next().unwrap();
    let config = parse(text).unwrap();
    let [chat, coder, embed, ear] = &config.models[..] else { panic!("{config:?}") };
    assert_eq!(chat.command, ["vllm", "serve", "Qwen/Qwen3-8B", "--host", "127.0.0.1", "--port", "${PORT}"]);
    assert_eq!((chat.idle, coder.idle), (Duration::from_secs(120), Duration::from_secs(30)));
    assert_eq!((&coder.snapshot, coder.port), (&Some("/snapshots/coder".into()), Some(8101)));
    assert!(embed.pinned && embed.gpus == ["1"] && ear.prefix.as_deref() == Some("/whisper"));
    assert_eq!(parse(&format!("\u{feff}{}", text.replace('\n', "\r\n"))), Ok(config));
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let mistakes = [
        ("idel = '5m'", "idel: no such key"),
        ("listen = '8000'", "listen: no such key"),
        ("idle = 30", "30s for seconds"),
        ("idle = 5m", "in \"idle = 5m\""),
        ("idle =\u{a0}'5m'", "idle =\\u{a0}"),
        ("pinned = 'yes'", "true or false"),
        ("port = 70000", "a port from 1"),
        ("port = 1", "a has the same"),
        ("gpus = ['first']", "no GPU's number"),
        ("gpus = []", "empty"),
        ("prefix = '/v1/x'", "serve needs"),
        ("health = 'health'", "not a path"),
        ("env = { A = 1.5 }", "expected a string"),
        ("snapshot = '/'", "add port = N"),
        ("snapshot = 'gs://bucket/b'", "that is a URL"),
        ("snapshot = 's3://'", "names no bucket"),
        ("command = 'server --port 80'", "put ${PORT}"),
        ("command = 'server --port $PORT'", "only ${PORT} is replaced"),
        ("command = 'server ${PORT} > log'", "no shell reads"),
        ("command = 'A=1 server ${PORT}'", "env = "),
        ("command = 'server \"${PORT}'", "quote"),
        ("[models.a]", "duplicate"),
        ("[models.b.1]", "needs quotes"),
    ];
    for (line, words) in mistakes {
        let found = parse(&format!("[models.a]\ncommand = 'x'\nport = 1\n\n[models.b]\n{line}\n")).unwrap_err();
        assert!(found.0 == 6 && found.1.contains(words), "{line}: {found:?}");
    }
    for (text, line, words) in [
        ("", 1, "no model"),
        ("\n[models.a]", 2, "needs a command"),
        ("\n[models.42]", 2, "like a pid"),
        ("\n[[models]]", 2, "[models.NAME]"),
        ("\n\nmax_body = '0B'", 3, "above zero"),
    ] {
        let found = parse(text).unwrap_err();
        assert!(found.0 == line && found.1.contains(words), "{text}: {found:?}");
    }
}

#[test]
fn only_loopback_goes_without_a_key() {
    let is_allowed =
        |top: &str| parse(&format!("{top}\n[models.a]\ncommand = 'x ${{PORT}}'")).unwrap().check_exposure();
    for top in ["", "listen = 80", "listen = '[::1]:80'", "listen = '0.0.0.0:80'\napi_key = 'k'"] {
        assert_eq!(is_allowed(top), Ok(()));
    }
    assert!(is_allowed("listen = '0.0.0.0:80'").is_err() && is_allowed("listen = '[::]:80'").is_err());
}
