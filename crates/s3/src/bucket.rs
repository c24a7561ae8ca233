//! Requests to the server, as calls that block.

use std::collections::BTreeMap;
use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use futures_util::future::{Either, select};
use futures_util::{StreamExt, TryStreamExt};
use gpunap_os::threads::{THREAD_NAME, without_signals, workers};
use gpunap_store::{Error, Result};
use object_store::aws::AmazonS3;
use object_store::client::HttpError;
use object_store::path::Path;
use object_store::{ObjectMeta, ObjectStore, ObjectStoreExt, PutMode, UpdateVersion};
use serde::Serialize;
use tokio::runtime::Runtime;
use tokio::time::{sleep, timeout};

use crate::Settings;
use crate::errors::{explain, failed};
use crate::seal::{OVERHEAD, SALT};

/// No object is larger. One that is does not get this much memory.
pub const LARGEST: usize = 256 << 20;
/// How often a request looks whether it has been cancelled.
const TICK: Duration = Duration::from_millis(50);

/// A client for the objects below one prefix. Its threads end with it.
pub struct Bucket {
    pub settings: Settings,
    client: AmazonS3,
    runtime: Runtime,
    has_failed: AtomicBool,
    is_cancellable: bool,
}

/// What the server says of an object.
#[derive(Clone)]
pub struct Status {
    pub size: u64,
    pub tag: Option<String>,
    /// By the server's clock.
    pub written: SystemTime,
}

impl From<&ObjectMeta> for Status {
    fn from(meta: &ObjectMeta) -> Self {
        Self { size: meta.size, tag: meta.e_tag.clone(), written: meta.last_modified.into() }
    }
}

/// When a write may happen.
#[derive(Clone, Copy)]
pub enum Condition<'a> {
    Always,
    Absent,
    Unchanged(&'a Status),
}

impl Bucket {
    pub fn connect(settings: &Settings) -> Result<Self> {
        // It fails only if it has been done before.
        #[allow(deprecated, reason = "ring has no post-quantum key exchange, which sealed objects do not depend on")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let client = settings.client.clone().build().map_err(|error| {
            failed(format_args!("cannot use {}: {}", settings.url, explain(&error, &settings.secrets)))
        })?;
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime.worker_threads(workers().min(settings.connections)).thread_name(THREAD_NAME).enable_all();
        let runtime = without_signals(|| runtime.build()).map_err(failed)?;
        Ok(Self {
            settings: settings.clone(),
            client,
            runtime,
            has_failed: AtomicBool::new(false),
            is_cancellable: false,
        })
    }

    /// The same, with requests that heed [`Settings::cancelled_by`].
    pub fn cancellable(self) -> Self {
        Self { is_cancellable: true, ..self }
    }

    pub fn url(&self, name: &str) -> String {
        format!("{}/{name}", self.settings.url)
    }

    /// Whether the last request has failed.
    pub fn has_failed(&self) -> bool {
        self.has_failed.load(Relaxed)
    }

    fn path(&self, name: &str) -> object_store::Result<Path> {
        Ok(Path::parse(format!("{}/{name}", self.settings.prefix).trim_matches('/'))?)
    }

    /// Runs a request, for as long as the server answers others. So a slow server is waited for, and a silent one is not.
    fn call<T>(&self, action: &str, mut request: impl AsyncFnMut() -> object_store::Result<T>) -> Result<T> {
        let Settings { url, secrets, timeout: patience, .. } = &self.settings;
        let silence = async {
            let ask = || async { self.client.head(&self.path("probe")?).await };
            sleep(*patience / 2).await;
            while timeout(*patience / 2, ask()).await.is_ok() {
                sleep(*patience / 2).await;
            }
            format!("the server has not answered for {} s", patience.as_secs())
        };
        let cancellation = async {
            while !(self.is_cancellable && self.settings.is_cancelled.load(Relaxed)) {
                sleep(TICK).await;
            }
            "the download has been given up".to_owned()
        };
        // The client does not repeat a conditional write whose connection breaks, but here that is harmless.
        let (started, mut pause) = (Instant::now(), Duration::from_millis(10));
        let request = async {
            loop {
                match request().await {
                    Err(error) if is_broken(&error) && started.elapsed() < *patience / 2 => sleep(pause).await,
                    outcome => return outcome,
                }
                pause = (pause * 2).min(*patience / 10);
            }
        };
        let outcome = self.runtime.block_on(async {
            match select(pin!(request), select(pin!(silence), pin!(cancellation))).await {
                Either::Left((Err(error), _)) if is_about_credentials(&error) => Err(format!(
                    "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY (asking for the \
                     machine's role: {})",
                    explain(&error, secrets)
                )),
                Either::Left((outcome, _)) => outcome.map_err(|error| explain(&error, secrets)),
                Either::Right((ended, _)) => Err(ended.factor_first().0),
            }
        });
        self.has_failed.store(outcome.is_err(), Relaxed);
        let server = Some(&self.settings.endpoint).filter(|it| !it.is_empty()).map(|it| format!(" at {it}"));
        outcome.map_err(|cause| failed(format_args!("cannot {action} {url}{}: {cause}", server.unwrap_or_default())))
    }

    /// Reads an object into `buffer`, if it exists. One of more than `most` bytes comes back empty.
    pub fn get(&self, name: &str, most: usize, buffer: &mut Vec<u8>) -> Result<Option<Status>> {
        self.call("read", async || {
            let found = match self.client.get(&self.path(name)?).await {
                Err(error) if is_missing(&error) => return Ok(None),
                found => found?,
            };
            let status = Status::from(&found.meta);
            buffer.clear();
            if status.size <= most as u64 {
                buffer.reserve_exact(status.size as usize);
                let mut pieces = found.into_stream();
                while let Some(piece) = pieces.try_next().await?.filter(|piece| buffer.len() + piece.len() <= most) {
                    buffer.extend_from_slice(&piece);
                }
            }
            Ok(Some(status))
        })
    }

    /// Writes an object, and says whether the condition has held. After a retry it may say no of a write that happened.
    pub fn put(&self, name: &str, bytes: Bytes, condition: Condition) -> Result<bool> {
        let mode = match condition {
            Condition::Always => PutMode::Overwrite,
            Condition::Absent => PutMode::Create,
            Condition::Unchanged(status) => PutMode::Update(UpdateVersion { e_tag: status.tag.clone(), version: None }),
        };
        self.call("write to", async || {
            use object_store::Error::{AlreadyExists, Precondition};
            match self.client.put_opts(&self.path(name)?, bytes.clone().into(), mode.clone().into()).await {
                Err(AlreadyExists { .. } | Precondition { .. }) if !matches!(condition, Condition::Always) => Ok(false),
                outcome => outcome.map(|_| true),
            }
        })
    }

    /// A value as the object `name`.
    pub fn seal_json(&self, name: &str, value: &impl Serialize) -> Result<Bytes> {
        let mut buffer = vec![0; SALT];
        serde_json::to_writer(&mut buffer, value).map_err(failed)?;
        if buffer.len() + OVERHEAD > LARGEST {
            return Err(Error::Invalid(format!("{} would be above the limit of {LARGEST} bytes", self.url(name))));
        }
        self.settings.key.seal(name, &mut buffer).map_err(failed)?;
        Ok(buffer.into())
    }

    /// The objects below `folder`, by their names in it.
    pub fn list(&self, folder: &str) -> Result<BTreeMap<String, Status>> {
        self.list_first(folder, usize::MAX)
    }

    pub fn list_first(&self, folder: &str, most: usize) -> Result<BTreeMap<String, Status>> {
        self.call("list", async || {
            let folder = self.path(folder)?;
            let entry = |meta: ObjectMeta| {
                let name = meta.location.as_ref().strip_prefix(folder.as_ref()).unwrap_or_default();
                (name.trim_start_matches('/').to_owned(), Status::from(&meta))
            };
            self.client.list(Some(&folder)).take(most).map_ok(entry).try_collect().await
        })
    }

    pub fn delete(&self, names: &[String]) -> Result<()> {
        if names.is_empty() {
            return Ok(());
        }
        self.call("delete from", async || {
            let paths: Vec<_> = names.iter().map(|name| self.path(name)).collect();
            let mut outcomes = self.client.delete_stream(futures_util::stream::iter(paths).boxed());
            while let Some(outcome) = outcomes.next().await {
                outcome.map(drop).or_else(|error| if is_missing(&error) { Ok(()) } else { Err(error) })?;
            }
            Ok(())
        })
    }
}

/// Whether it is the connection that has failed.
fn is_broken(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |error| error.source()).any(|error| error.is::<HttpError>())
}

/// Whether it is the object that is missing, and not its bucket.
fn is_missing(error: &object_store::Error) -> bool {
    matches!(error, object_store::Error::NotFound { .. }) && !error.to_string().contains("NoSuchBucket")
}

/// Whether the client has asked the machine for credentials in vain.
fn is_about_credentials(error: &object_store::Error) -> bool {
    ["/latest/api/token ", "/latest/meta-data/"].iter().any(|path| error.to_string().contains(path))
}
