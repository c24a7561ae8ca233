//! A GPU with room for ten units, servers on it, and a client.
//!
//! A model's command is its size. A server echoes what it gets. `/hold` streams one event, and another each time that
//! [`Rig::release`] is called; `/hang` never answers; `/socket` echoes bytes after an upgrade.

use std::convert::Infallible;
use std::fmt::Display;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use gpunap_control::{Failure, Kind, Result};
use http_body_util::{BodyExt, Full};
use hyper::body::{Body, Bytes, Frame, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio::sync::mpsc;
use tokio::task::{AbortHandle, JoinHandle, JoinSet};

use crate::backend::{Backend, Depth, Found, Seen};
use crate::board::{Board, Slot};
use crate::refusal::{Answer, json_answer};
use crate::{file, probe, server};

const ROOM: u64 = 10;

#[derive(Default)]
pub struct Job {
    size: u64,
    server: Option<AbortHandle>,
    pub parked: Option<Depth>,
    pub streams: Vec<mpsc::UnboundedSender<Bytes>>,
    /// The verbs of the steps that fail.
    pub refuses: &'static str,
}

impl Job {
    fn used(&self) -> u64 {
        if self.server.is_some() && self.parked.is_none() { self.size } else { 0 }
    }

    pub fn open_streams(&self) -> usize {
        self.streams.iter().filter(|it| !it.is_closed()).count()
    }
}

pub struct Fake {
    names: Vec<String>,
    pub jobs: Arc<Mutex<Vec<Job>>>,
    steps: Mutex<Vec<String>>,
    runtime: Handle,
}

impl Fake {
    fn step(&self, verb: &str, model: usize, more: impl Display) -> Result<()> {
        if self.jobs.lock()[model].refuses.contains(verb) {
            return Err(Kind::Failed.because("it refuses"));
        }
        self.steps.lock().push(format!("{verb} {} {more}", self.names[model]).trim().into());
        Ok(())
    }

    fn need_room(&self, model: usize, leaving: Option<usize>) -> Result<()> {
        let full = || Kind::NoGpuMemory.because("the GPU is full");
        self.fits(model, leaving).filter(|fits| *fits).map(drop).ok_or_else(full)
    }
}

impl Backend for Fake {
    fn find(&self, _: usize) -> Option<Found> {
        None
    }

    fn start(&self, model: usize) -> Result<u16> {
        self.step("start", model, "").and(self.need_room(model, None))?;
        let _inside = self.runtime.enter();
        let listener = server::listen(([127, 0, 0, 1], 0).into())?;
        let (port, jobs, name) = (listener.local_addr()?.port(), self.jobs.clone(), self.names[model].clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((stream, _)) = listener.accept().await {
                let (jobs, name) = (jobs.clone(), name.clone());
                let service = hyper::service::service_fn(move |it| answer(it, jobs.clone(), model, name.clone()));
                let builder = hyper::server::conn::http1::Builder::new();
                connections.spawn(builder.serve_connection(TokioIo::new(stream), service).with_upgrades());
            }
        });
        let job = &mut self.jobs.lock()[model];
        (job.server, job.parked) = (Some(task.abort_handle()), None);
        Ok(port)
    }

    fn ready(&self, _: usize) {}

    fn ended(&self, model: usize) -> Option<Failure> {
        self.jobs.lock()[model].server.is_none().then(|| Kind::Failed.because("it was killed"))
    }

    fn look(&self, model: usize) -> Result<Seen> {
        let parked = self.jobs.lock()[model].parked.map(|depth| depth.min(Depth::OffGpu));
        Ok(Seen { parked, gpus: ["GPU-0".into()].into(), ..Seen::default() })
    }

    fn fits(&self, model: usize, leaving: Option<usize>) -> Option<bool> {
        let jobs = self.jobs.lock();
        let used: u64 = jobs.iter().map(Job::used).sum();
        Some(used - leaving.map_or(0, |it| jobs[it].used()) + jobs[model].size <= ROOM)
    }

    fn park(&self, model: usize, depth: Depth) -> Result<(Depth, u64)> {
        self.step("park", model, format_args!("{depth:?}"))?;
        self.jobs.lock()[model].parked = Some(depth);
        Ok((depth, 100))
    }

    fn wake(&self, model: usize) -> Result<u64> {
        self.need_room(model, None).and_then(|()| self.step("wake", model, ""))?;
        self.jobs.lock()[model].parked = None;
        Ok(100)
    }

    fn switch(&self, leaving: usize, model: usize) -> Result<(u64, u64)> {
        self.need_room(model, Some(leaving)).and_then(|()| self.step("switch", leaving, &self.names[model]))?;
        let jobs = &mut *self.jobs.lock();
        (jobs[leaving].parked, jobs[model].parked) = (Some(Depth::ContextKept), None);
        Ok((100, 100))
    }

    fn stop(&self, model: usize, _: bool) {
        self.jobs.lock()[model].server.take().inspect(|server| server.abort());
    }

    fn note(&self, text: &dyn Display) {
        println!("{text}");
    }
}

struct Events(mpsc::UnboundedReceiver<Bytes>);

impl Body for Events {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.0.poll_recv(context).map(|event| event.map(|it| Ok(Frame::data(it))))
    }
}

async fn answer(
    mut request: Request<Incoming>,
    jobs: Arc<Mutex<Vec<Job>>>,
    model: usize,
    name: String,
) -> std::result::Result<Answer, Infallible> {
    let upgrade = hyper::upgrade::on(&mut request);
    let ((head, body), (sender, events)) = (request.into_parts(), mpsc::unbounded_channel());
    let body = String::from_utf8(body.collect().await.unwrap().to_bytes().into()).unwrap();
    let answer = Response::builder();
    Ok(match head.uri.path() {
        "/v1/models" => json_answer(&json!({ "data": [{ "id": name.replace("aliased", "own"), "max_model_len": 7 }] })),
        "/socket" => {
            tokio::spawn(async {
                let (mut from, mut to) = tokio::io::split(TokioIo::new(upgrade.await.unwrap()));
                tokio::io::copy(&mut from, &mut to).await
            });
            let answer = answer.status(101).header("connection", "upgrade").header("upgrade", "websocket");
            answer.body(Default::default()).unwrap()
        }
        path @ ("/hold" | "/hang") => {
            sender.send("data: 1\n\n".into()).unwrap();
            jobs.lock()[model].streams.push(sender);
            if path == "/hang" {
                std::future::pending::<()>().await;
            }
            answer.header("content-type", "text/event-stream").body(Events(events).boxed_unsync()).unwrap()
        }
        _ => {
            let (is_parked, key) = (jobs.lock()[model].parked.is_some(), head.headers.contains_key("authorization"));
            json_answer(
                &json!({ "by": name, "uri": head.uri.to_string(), "body": body, "parked": is_parked, "key": key }),
            )
        }
    })
}

pub struct Rig {
    pub fake: Arc<Fake>,
    pub board: Arc<Board>,
    pub port: u16,
    pub end: mpsc::UnboundedSender<()>,
    pub server: JoinHandle<()>,
}

/// Waits for something to become true.
pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let waiting = async {
        while !holds() {
            tokio::time::sleep(Duration::from_millis(2)).await;
        }
    };
    assert!(tokio::time::timeout(Duration::from_secs(30), waiting).await.is_ok(), "waited in vain until {what}");
}

pub async fn send(port: u16, request: hyper::http::request::Builder, body: &str) -> Response<Incoming> {
    let request = request.body(Full::new(body.to_owned().into())).unwrap();
    let mut sender = probe::connect(port).await.unwrap();
    tokio::time::timeout(Duration::from_secs(30), sender.send_request(request)).await.unwrap().unwrap()
}

/// The status and the body, as JSON or else as a string.
pub async fn read(answer: Response<Incoming>) -> (u16, Value) {
    let (status, bytes) = (answer.status().as_u16(), answer.collect().await.unwrap().to_bytes());
    (status, serde_json::from_slice(&bytes).unwrap_or_else(|_| String::from_utf8_lossy(&bytes).into()))
}

impl Rig {
    /// Each model is a name, a size and more lines for the file. It returns once all have started.
    pub async fn new(top: &str, models: &[(&str, u64, &str)]) -> Self {
        let entry =
            |(name, size, more): &(&str, u64, &str)| format!("[models.{name}]\ncommand = '{size} ${{PORT}}'\n{more}\n");
        let text = format!("{top}\n{}", models.iter().map(entry).collect::<String>());
        let config = Arc::new(file::parse(text.as_bytes(), String::new(), "/".as_ref()).unwrap());
        let jobs = models.iter().map(|&(_, size, _)| Job { size, ..Job::default() }).collect();
        let names = models.iter().map(|model| model.0.into()).collect();
        let fake =
            Fake { names, jobs: Arc::new(Mutex::new(jobs)), steps: Mutex::default(), runtime: Handle::current() };
        let (fake, (end, told)) = (Arc::new(fake), mpsc::unbounded_channel());
        let (board, listener) = (Board::new(config, fake.clone()), server::listen(([127, 0, 0, 1], 0).into()).unwrap());
        let (port, shared) = (listener.local_addr().unwrap().port(), board.clone());
        let server = tokio::spawn(server::run(listener, shared, told));
        eventually("all have started", || board.with(|slots| slots.iter().all(|it| it.start_at.is_none()))).await;
        Self { fake, board, port, end, server }
    }

    /// The steps since the last call.
    pub fn steps(&self) -> Vec<String> {
        std::mem::take(&mut self.fake.steps.lock())
    }

    pub async fn until(&self, model: usize, holds: impl Fn(&Slot) -> bool) {
        eventually("the slot is as expected", || self.board.with(|slots| holds(&slots[model]))).await;
    }

    /// The request is on its way once this returns.
    pub fn post(&self, path: &str, model: &str) -> JoinHandle<Response<Incoming>> {
        let (port, request, body) = (self.port, Request::post(path), json!({ "model": model }).to_string());
        tokio::spawn(async move { send(port, request, &body).await })
    }

    pub async fn get(&self, path: &str) -> (u16, Value) {
        read(send(self.port, Request::get(path), "").await).await
    }

    /// Demands an answer from this model, while it is awake.
    pub async fn ask(&self, model: &str) {
        check(self.post("/v1/completions", model), model).await;
    }

    /// Sends these bytes on each of a model's streams, and ends them if it is the `last`.
    pub fn release(&self, model: usize, text: &'static str, last: bool) {
        let streams = &mut self.fake.jobs.lock()[model].streams;
        streams.retain(|stream| stream.send(text.into()).is_ok() && !last);
    }
}

pub async fn check(pending: JoinHandle<Response<Incoming>>, model: &str) {
    let (status, body) = read(pending.await.unwrap()).await;
    assert!(status == 200 && body["by"] == model && body["parked"] == false, "{status} {body}");
}

/// The status and the code of an error.
pub async fn refusal(answer: Response<Incoming>) -> (u16, String) {
    let (status, body) = read(answer).await;
    (status, body["error"]["code"].as_str().unwrap_or_else(|| panic!("{status} {body}")).into())
}

pub async fn next_text(body: &mut Incoming) -> String {
    String::from_utf8(body.frame().await.unwrap().unwrap().into_data().unwrap().into()).unwrap()
}
