//! Sends a request to its model, and passes the answer on as it comes.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::http::request::Parts;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use prometheus_client::metrics::counter::Counter;
use tokio::time::Instant;

use crate::board::{Board, Lease};
use crate::refusal::{Answer, Refusal, whole};
use crate::route::Named;
use crate::{metrics, probe};

/// JSON of a known length up to this is read whole, so that a crash within it can still become an error.
const SHORT: u64 = 1 << 20;
/// The headers that are about one connection.
const HOP_BY_HOP: [&str; 8] = [
    "connection",
    "keep-alive",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
    "expect",
];

fn strip(headers: &mut HeaderMap) {
    let listed = headers.get_all(header::CONNECTION).iter().flat_map(|it| it.to_str()).flat_map(|it| it.split(','));
    let listed: Vec<String> = listed.map(|name| name.trim().to_ascii_lowercase()).collect();
    listed.iter().map(String::as_str).chain(HOP_BY_HOP).for_each(|name| _ = headers.remove(name));
}

/// `named` is where the body has the model's name, which its server may know by another.
pub async fn forward(
    board: &Arc<Board>,
    model: usize,
    mut head: Parts,
    body: Bytes,
    named: Option<Named>,
) -> Result<Answer, Refusal> {
    let arrived = Instant::now();
    // Nothing has been sent to a server that is not there, so the request can wait for the next one.
    let (lease, mut sender) = loop {
        let lease = board.lease(model, arrived).await?;
        match probe::connect(lease.target.port).await {
            Ok(sender) => break (lease, sender),
            Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => lease.raise_alarm(true),
            Err(error) => return Err(crashed(&lease, &error)),
        }
    };
    let body = named.zip(lease.target.alias.as_deref()).map_or(body.clone(), |(it, alias)| it.replace(&body, alias));
    let counter =
        |way| board.metrics.body_bytes.get_or_create(&metrics::with(board.name(model), "direction", way)).clone();
    counter("in").inc_by(body.len() as u64);

    let websocket =
        head.headers.get(header::UPGRADE).filter(|it| it.as_bytes().eq_ignore_ascii_case(b"websocket")).cloned();
    let client = head.extensions.remove::<OnUpgrade>().filter(|_| websocket.is_some());
    strip(&mut head.headers);
    if let Some(protocol) = websocket {
        head.headers.extend([(header::CONNECTION, HeaderValue::from_static("upgrade")), (header::UPGRADE, protocol)]);
    }
    if !body.is_empty() {
        head.headers.insert(header::CONTENT_LENGTH, body.len().into());
    }
    head.headers.entry(header::HOST).or_insert(HeaderValue::from_static("127.0.0.1"));
    head.version = Version::HTTP_11;
    let sent = sender.send_request(Request::from_parts(head, Full::new(body))).await;
    let (mut head, body) = sent.map_err(|error| crashed(&lease, &error))?.into_parts();
    head.version = Version::HTTP_11;
    if head.status == StatusCode::SWITCHING_PROTOCOLS
        && let Some((client, server)) = client.zip(head.extensions.remove::<OnUpgrade>())
    {
        tokio::spawn(join(client, server, lease));
        return Ok(Response::from_parts(head, whole(Bytes::new())));
    }
    if head.status.is_server_error() {
        lease.raise_alarm(false);
    }
    strip(&mut head.headers);
    let is = |kind: &str| {
        head.headers.get(header::CONTENT_TYPE).is_some_and(|it| it.as_bytes().starts_with(kind.as_bytes()))
    };
    let (length, passed) = (body.size_hint().exact(), counter("out"));
    if is("application/json") && length.is_some_and(|length| length <= SHORT) {
        let bytes = body.collect().await.map_err(|error| crashed(&lease, &error))?.to_bytes();
        passed.inc_by(bytes.len() as u64);
        return Ok(Response::from_parts(head, whole(bytes)));
    }
    let has_events =
        is("text/event-stream") && length.is_none() && !head.headers.contains_key(header::CONTENT_ENCODING);
    let stream = Stream { body, lease: Some(lease), has_events, line_ends: 2, passed };
    Ok(Response::from_parts(head, stream.boxed_unsync()))
}

fn crashed(lease: &Lease, error: &dyn std::fmt::Display) -> Refusal {
    lease.raise_alarm(true);
    let message = format!("the server of {} failed during the request: {error}", lease.board.name(lease.model));
    Refusal::new(StatusCode::BAD_GATEWAY, "model_crashed", message)
}

/// Passes a WebSocket's bytes both ways, with the model awake.
async fn join(client: OnUpgrade, server: OnUpgrade, _lease: Lease) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
    }
}

/// An answer's body, which keeps its model awake until it has ended or is dropped.
struct Stream {
    body: Incoming,
    lease: Option<Lease>,
    has_events: bool,
    /// How many line ends came last. After two, an event is whole.
    line_ends: usize,
    passed: Counter,
}

impl Body for Stream {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if self.lease.is_none() {
            return Poll::Ready(None);
        }
        Poll::Ready(match ready!(Pin::new(&mut self.body).poll_frame(context)) {
            Some(Ok(frame)) => {
                if let Some(data) = frame.data_ref() {
                    self.passed.inc_by(data.len() as u64);
                    let text = data.iter().rposition(|byte| !b"\r\n".contains(byte));
                    let ends = data[text.map_or(0, |last| last + 1)..].iter().filter(|&&byte| byte == b'\n').count();
                    self.line_ends = ends + if text.is_some() { 0 } else { self.line_ends };
                }
                Some(Ok(frame))
            }
            Some(Err(error)) => match self.lease.take().map(|lease| crashed(&lease, &error)) {
                Some(refusal) if self.has_events && self.line_ends >= 2 => {
                    Some(Ok(Frame::data(format!("data: {}\n\n", refusal.json()).into())))
                }
                // Only a broken connection can tell the client that the rest is missing.
                _ => Some(Err(error)),
            },
            None => {
                self.lease = None;
                None
            }
        })
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
