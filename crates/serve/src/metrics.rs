//! What `/metrics` shows.

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// No value comes from a request, so there are only so many.
type Labels = Vec<(&'static str, String)>;

pub fn of(model: &str) -> Labels {
    vec![("model", model.into())]
}

pub fn with(model: &str, label: &'static str, value: &str) -> Labels {
    vec![("model", model.into()), (label, value.into())]
}

/// Declares the metrics. Each one's comment is its help text.
macro_rules! metrics {
    ($(#[doc = $help:literal] $name:ident: $kind:ty = $new:expr,)+) => {
        pub struct Metrics {
            registry: Registry,
            $(#[doc = $help] pub $name: Family<Labels, $kind>,)+
        }

        impl Metrics {
            pub fn new() -> Self {
                let mut registry = Registry::with_prefix("gpunap_serve");
                $(
                    let $name = Family::<Labels, $kind>::new_with_constructor($new);
                    registry.register(stringify!($name), $help.trim().trim_end_matches('.'), $name.clone());
                )+
                Self { registry, $($name),+ }
            }
        }
    };
}

metrics! {
    /// 1 for the state that a model is in.
    state: Gauge = Gauge::default,
    /// Requests that a model is answering.
    in_flight: Gauge = Gauge::default,
    /// Requests that wait for a model.
    waiting: Gauge = Gauge::default,
    /// GPU memory that a model has while it is awake.
    gpu_bytes: Gauge = Gauge::default,
    /// Host memory that holds a model's GPU data.
    host_bytes: Gauge = Gauge::default,
    /// Requests, by the status of their answer.
    requests: Counter = Counter::default,
    /// Starts of a model's job.
    starts: Counter = Counter::default,
    /// Crashes of a model's job, and starts that failed.
    crashes: Counter = Counter::default,
    /// Wakes, by the state that they were from.
    wakes: Counter = Counter::default,
    /// Steps down, by the state that they led to.
    parks: Counter = Counter::default,
    /// GPU data that wakes and parks have copied.
    moved_bytes: Counter = Counter::default,
    /// Bodies of requests and of answers.
    body_bytes: Counter = Counter::default,
    /// How long wakes have taken.
    wake_seconds: Histogram = seconds,
    /// How long the requests that had to wait for a model have waited.
    wait_seconds: Histogram = seconds,
}

fn seconds() -> Histogram {
    Histogram::new(exponential_buckets(0.025, 2.0, 15))
}

impl Metrics {
    pub fn text(&self) -> String {
        let mut text = String::new();
        // Writing to a string does not fail.
        let _ = prometheus_client::encoding::text::encode(&mut text, &self.registry);
        text
    }
}
