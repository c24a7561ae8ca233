//! Talking to a model's server.

use std::net::Ipv4Addr;
use std::time::Duration;

use http_body_util::{BodyExt, Full, Limited};
use hyper::body::Bytes;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, StatusCode, header};
use hyper_util::rt::TokioIo;
use serde_json::Value;
use tokio::net::TcpStream;

use crate::config::Model;

/// How long a question of `serve`'s own may take.
const PATIENCE: Duration = Duration::from_secs(5);

/// A connection for one request. It closes when the request or its answer is dropped, which cancels the request.
///
/// One that was kept could be closed by the server just as a request goes out, and that could not be sent again safely.
pub async fn connect(port: u16) -> std::io::Result<SendRequest<Full<Bytes>>> {
    let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
    stream.set_nodelay(true)?;
    let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(std::io::Error::other)?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// `None` if it takes too long.
async fn get(port: u16, path: &str) -> Option<Result<(StatusCode, Bytes), Box<dyn std::error::Error + Send + Sync>>> {
    let ask = async {
        let request = Request::get(path).header(header::HOST, format!("127.0.0.1:{port}")).body(Full::default())?;
        let mut sender = connect(port).await?;
        let (head, body) = sender.send_request(request).await?.into_parts();
        Ok((head.status, Limited::new(body, 1 << 20).collect().await.map(|it| it.to_bytes()).unwrap_or_default()))
    };
    tokio::time::timeout(PATIENCE, ask).await.ok()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Health {
    Well,
    Slow,
    Ill(StatusCode),
    Unreachable,
}

/// A server need not know the usual path, so without a path of its own any answer does that is no server error.
pub async fn health(model: &Model, port: u16) -> Health {
    match get(port, model.health_path()).await {
        None => Health::Slow,
        Some(Err(_)) => Health::Unreachable,
        Some(Ok((status, _))) if status.is_success() || model.health.is_none() && !status.is_server_error() => {
            Health::Well
        }
        Some(Ok((status, _))) => Health::Ill(status),
    }
}

/// What it lists under `/v1/models`.
pub async fn models(port: u16) -> Vec<Value> {
    let read =
        |(_, body): (StatusCode, Bytes)| serde_json::from_slice::<Value>(&body).ok()?["data"].as_array().cloned();
    let all = get(port, "/v1/models").await.and_then(Result::ok).and_then(read);
    all.into_iter().flatten().filter(|entry| entry["id"].is_string()).collect()
}
