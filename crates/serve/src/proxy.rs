//! Answers a request, or finds its model and hands it on.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use http_body_util::BodyExt;
use hyper::body::{Body, Bytes, Incoming};
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Method, Request, StatusCode};
use serde_json::{Value, json};
use subtle::ConstantTimeEq;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use crate::board::Board;
use crate::refusal::{Answer, Refusal, json_answer, text_answer};
use crate::route::{self, Named};
use crate::{metrics, relay};

/// The paths that probes of the usual servers and of Kubernetes ask for.
const HEALTH: [&str; 6] = ["/health", "/v1/health", "/healthz", "/livez", "/readyz", "/ping"];
/// How many bytes of bodies are held at a time, unless one body may be larger.
const ALL_BODIES: u64 = 1 << 30;
/// How long a client may pause within its body.
const PAUSE: Duration = Duration::from_secs(60);
/// A larger body is searched on another thread, so that streams do not stutter.
const SMALL: usize = 256 << 10;

pub struct Proxy {
    board: Arc<Board>,
    /// A permit for each byte.
    bodies: Semaphore,
    created: u64,
}

impl Proxy {
    pub fn new(board: Arc<Board>) -> Self {
        let bodies = Semaphore::new(ALL_BODIES.max(board.config.max_body) as usize);
        Self { board, bodies, created: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs() }
    }

    pub async fn answer(&self, request: Request<Incoming>) -> Answer {
        let mut model = None;
        let answer = self.try_answer(request, &mut model).await.unwrap_or_else(|refusal| refusal.answer());
        if model.is_some() || !answer.status().is_success() {
            let labels = metrics::with(model.map_or("", |it| self.board.name(it)), "status", answer.status().as_str());
            self.board.metrics.requests.get_or_create(&labels).inc();
        }
        answer
    }

    async fn try_answer(&self, request: Request<Incoming>, chosen: &mut Option<usize>) -> Result<Answer, Refusal> {
        let config = &*self.board.config;
        let (mut head, mut body) = request.into_parts();
        let uri = head.uri.clone();
        let prefixed = route::by_prefix(&config.models, uri.path());
        let (known, path) = prefixed.map_or((config.takes_all.then_some(0), uri.path()), |(it, rest)| (Some(it), rest));
        let only_looks = matches!(head.method, Method::GET | Method::HEAD);
        if only_looks && prefixed.is_none() && HEALTH.contains(&path) {
            return known.map_or_else(|| Ok(json_answer(&json!({ "status": "ok" }))), |model| self.health(model));
        }
        if let Err(refusal) = self.check_key(&mut head.headers) {
            tokio::spawn(discard(body));
            return Err(refusal);
        }
        if only_looks && let Some(answer) = self.own_answer(prefixed.is_some(), known, path) {
            return answer;
        }
        let (bytes, _held) = match self.read(&mut body).await {
            Ok(read) => read,
            Err(refusal) => {
                // A client that waits to be asked for its body has sent none.
                (!head.headers.contains_key(header::EXPECT)).then(|| tokio::spawn(discard(body)));
                return Err(refusal);
            }
        };
        let named = find_name(&head.headers, &bytes).await;
        let asked = named.as_ref().map(|it| it.name.clone()).or_else(|| route::in_query(uri.query()?));
        let model = *chosen.insert(known.map_or_else(|| self.by_name(asked.as_deref()), Ok)?);
        let target = [path].into_iter().chain(uri.query()).collect::<Vec<_>>().join("?");
        head.uri = target.parse().map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, "invalid_url", error))?;
        if let Some(Ok(prefix)) =
            config.models[model].prefix.as_deref().filter(|_| prefixed.is_some()).map(HeaderValue::from_str)
        {
            head.headers.insert("x-forwarded-prefix", prefix);
        }
        let named = named.filter(|named| named.name == config.models[model].name);
        relay::forward(&self.board, model, head, bytes, named).await
    }

    /// The key goes no further.
    fn check_key(&self, headers: &mut HeaderMap) -> Result<(), Refusal> {
        let Some(key) = &self.board.config.api_key else { return Ok(()) };
        let (bearer, plain) = (headers.remove(header::AUTHORIZATION), headers.remove("x-api-key"));
        let bearer = bearer.as_ref().and_then(|it| it.as_bytes().split_at_checked(7));
        let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer ")).map(|(_, key)| key);
        let mut shown = bearer.into_iter().chain(plain.as_ref().map(HeaderValue::as_bytes));
        if shown.any(|shown| shown.trim_ascii().ct_eq(key.as_bytes()).into()) {
            return Ok(());
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY`";
        Err(Refusal::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }

    /// The answer to a `GET` that wakes nothing. `known` is the model that the path is for.
    fn own_answer(&self, is_prefixed: bool, known: Option<usize>, path: &str) -> Option<Result<Answer, Refusal>> {
        let is_probe = |&model: &usize| {
            HEALTH.contains(&path) || self.board.config.models[model].health_path().split('?').next() == Some(path)
        };
        if let Some(model) = known.filter(is_probe) {
            return Some(self.health(model));
        }
        if path == "/metrics" && !is_prefixed {
            return Some(Ok(text_answer(metrics::CONTENT_TYPE, self.board.metrics_text())));
        }
        match path.strip_prefix("/v1/models")? {
            "" | "/" => Some(Ok(json_answer(&json!({ "object": "list", "data": self.listing(known) })))),
            rest => {
                let name = route::decode(rest.strip_prefix('/')?);
                let found = self.listing(known).into_iter().find(|entry| entry["id"] == name);
                Some(found.map(|entry| json_answer(&entry)).ok_or_else(|| self.unknown(&name)))
            }
        }
    }

    /// A parked model is well, since it can answer.
    fn health(&self, model: usize) -> Result<Answer, Refusal> {
        use crate::board::State::{Starting, Stopped};
        match self.board.with(|slots| slots[model].state) {
            state @ (Stopped | Starting) => Err(Refusal::unavailable(
                "model_unavailable",
                format_args!("{} is {}", self.board.name(model), state.name()),
            )),
            state => Ok(json_answer(&json!({ "status": "ok", "state": state.name() }))),
        }
    }

    /// Each entry has what the model's server has said of it, such as its context length.
    fn listing(&self, only: Option<usize>) -> Vec<Value> {
        let entry = |id: &str, state: &str, said: Option<&Value>| {
            let usual = json!({ "object": "model", "created": self.created, "owned_by": "gpunap" });
            let known = gpunap_control::merged(usual, said.cloned().unwrap_or_default());
            gpunap_control::merged(known, json!({ "id": id, "state": state }))
        };
        self.board.with(|slots| match &slots[0] {
            slot if self.board.config.takes_all && !slot.listed.is_empty() => slot
                .listed
                .iter()
                .map(|it| entry(it["id"].as_str().unwrap_or(""), slot.state.name(), Some(it)))
                .collect(),
            _ => {
                let shown = slots.iter().enumerate().filter(|(model, _)| only.is_none_or(|only| only == *model));
                shown
                    .map(|(model, slot)| entry(self.board.name(model), slot.state.name(), slot.listed.first()))
                    .collect()
            }
        })
    }

    fn by_name(&self, name: Option<&str>) -> Result<usize, Refusal> {
        let models = &self.board.config.models;
        let Some(name) = name else {
            let message = "the request names no model; send a JSON object or a form with a string `model`";
            return Err(Refusal::new(StatusCode::BAD_REQUEST, "missing_model", message));
        };
        models.iter().position(|model| model.name == name).ok_or_else(|| self.unknown(name))
    }

    fn unknown(&self, name: &str) -> Refusal {
        let message = format!("there is no model '{name:.100}'; /v1/models lists them");
        Refusal::new(StatusCode::NOT_FOUND, "model_not_found", message)
    }

    /// The whole body, and its share of the memory for bodies.
    async fn read(&self, body: &mut Incoming) -> Result<(Bytes, Option<SemaphorePermit<'_>>), Refusal> {
        let (limit, mut bytes, mut held) = (self.board.config.max_body, Vec::new(), None::<SemaphorePermit>);
        loop {
            if (bytes.len() as u64).saturating_add(body.size_hint().lower()) > limit {
                let message = format!("a request's body has at most {}", gpunap_protocol::Bytes(limit));
                return Err(Refusal::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message));
            }
            let stalled = |_| Refusal::new(StatusCode::REQUEST_TIMEOUT, "body_timeout", "the body has stopped coming");
            let Some(frame) = timeout(PAUSE, body.frame()).await.map_err(stalled)? else {
                bytes.shrink_to_fit();
                return Ok((bytes.into(), held));
            };
            let frame = frame.map_err(|error| Refusal::new(StatusCode::BAD_REQUEST, "invalid_body", error))?;
            let data = frame.into_data().unwrap_or_default();
            let more = self.bodies.try_acquire_many(data.len() as u32).map_err(|_| {
                Refusal::new(StatusCode::TOO_MANY_REQUESTS, "too_many_bodies", "too many large requests are waiting")
            })?;
            match &mut held {
                Some(held) => held.merge(more),
                None => held = Some(more),
            }
            bytes.extend_from_slice(&data);
        }
    }
}

async fn find_name(headers: &HeaderMap, body: &Bytes) -> Option<Named> {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|it| it.to_str().ok()).unwrap_or_default();
    if body.len() <= SMALL {
        return Named::find(kind, body);
    }
    let (kind, body) = (kind.to_owned(), body.clone());
    tokio::task::spawn_blocking(move || Named::find(&kind, &body)).await.ok()?
}

/// Reads a refused body for a while. A client that is cut off while it sends never sees the answer.
async fn discard(mut body: Incoming) {
    let _ = timeout(Duration::from_secs(5), async { while let Some(Ok(_)) = body.frame().await {} }).await;
}
