//! Streams and events. Queued work runs as late as it may: on the thread that waits for it or asks about it.

pub mod capture;

use std::collections::VecDeque;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::{Duration, Instant};

use capture::Capture;

use crate::context::{self, Context};
use crate::error::{INVALID_HANDLE, NOT_READY, Result, STREAM_CAPTURE_UNSUPPORTED, ensure};
use crate::process;
use crate::signal::Signal;
use crate::table::{Handle, Table, lock, serial};
use crate::work::{Stall, Work};

/// A call that finds this much work queued waits for half of it.
const QUEUE_DEPTH: u64 = 1024;
/// How often a wait on a value in memory looks again.
const POLL: Duration = Duration::from_micros(500);
const NON_BLOCKING: u32 = 1;

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Legacy,
    /// The default stream of one thread.
    PerThread(u64),
    Created,
}

pub struct Stream {
    pub id: u64,
    pub context: Arc<Context>,
    /// Its green context, or null.
    pub green: Handle,
    pub role: Role,
    pub flags: u32,
    pub priority: i32,
    pub capture: Mutex<Option<Arc<Capture>>>,
    /// Its handle is dead, but its work still counts.
    destroyed: AtomicBool,
    queue: Mutex<Queue>,
    progress: Condvar,
}

#[derive(Default)]
struct Queue {
    /// Each with the [`serial`] of its submission.
    waiting: VecDeque<(Work, u64)>,
    submitted: u64,
    done: u64,
    /// Whether some thread has taken the next piece of work.
    running: bool,
}

/// A place in a stream, which is reached when all work before it is done.
#[derive(Clone)]
pub struct Point {
    stream: Arc<Stream>,
    count: u64,
}

static STREAMS: Table<Stream> = Table::new();

impl Stream {
    fn new(context: Arc<Context>, green: Handle, role: Role, flags: u32, priority: i32) -> Self {
        let (capture, destroyed, queue, progress) = Default::default();
        Self { id: serial(), context, green, role, flags, priority, capture, destroyed, queue, progress }
    }

    /// Creates one in the context, green or not, with the handle `owner`.
    pub fn create(owner: Handle, flags: u32, priority: i32) -> Result<Handle> {
        crate::error::valid(flags <= NON_BLOCKING)?;
        let context = Context::get(owner)?;
        context.health()?;
        Ok(STREAMS.add(Self::new(context, context::green(owner), Role::Created, flags, priority)))
    }

    /// One that is on no list, so that only those wait for it who are given a point in it.
    pub fn unlisted(context: Arc<Context>) -> Arc<Self> {
        Arc::new(Self::new(context, 0, Role::Created, NON_BLOCKING, 0))
    }

    /// The stream that a `CUstream` means in the running entry point, or the error that its context has met.
    pub fn get(handle: Handle) -> Result<Arc<Self>> {
        let role = match handle {
            0 if process::per_thread_variant() => Role::PerThread(process::thread()),
            0 | 1 => Role::Legacy,
            2 => Role::PerThread(process::thread()),
            _ => {
                let stream = STREAMS.get(handle)?;
                ensure(!stream.destroyed.load(SeqCst), INVALID_HANDLE)?;
                return stream.context.health().map(|()| stream);
            }
        };
        let (context, green) = (Context::current()?, context::green(context::top()));
        let wanted = |stream: &Self| stream.role == role && stream.context.id == context.id && stream.green == green;
        STREAMS.get(STREAMS.find_or_add(wanted, || Self::new(context.clone(), green, role, 0, 0)))
    }

    pub fn destroy(handle: Handle) -> Result {
        let stream = STREAMS.get(handle)?;
        ensure(!stream.destroyed.swap(true, SeqCst), INVALID_HANDLE)?;
        if let Some(capture) = stream.capturing().filter(|capture| capture.origin == stream.id) {
            capture.close();
        }
        STREAMS.retain(|stream| !(stream.destroyed.load(SeqCst) && stream.is_idle()));
        stream.context.health()
    }

    pub fn all(wanted: impl Fn(&Self) -> bool) -> Vec<Arc<Self>> {
        STREAMS.filter(wanted)
    }

    pub fn capturing(&self) -> Option<Arc<Capture>> {
        lock(&self.capture).clone()
    }

    /// Whether work in this stream has to wait for earlier work in `other` although nobody asked for that.
    pub fn follows(&self, other: &Self) -> bool {
        (self.context.id, self.green) == (other.context.id, other.green)
            && (self.flags | other.flags) & NON_BLOCKING == 0
            && (self.role == Role::Legacy) != (other.role == Role::Legacy)
    }

    /// Whether it belongs to the context with this id and, unless that is null, to this green context of it.
    pub fn is_within(&self, context: u64, green: Handle) -> bool {
        self.context.id == context && (green == 0 || self.green == green)
    }

    fn is_idle(&self) -> bool {
        let queue = lock(&self.queue);
        queue.done == queue.submitted
    }

    pub fn end(self: &Arc<Self>) -> Point {
        Point { stream: self.clone(), count: lock(&self.queue).submitted }
    }

    /// Queues work, or records it if the stream is capturing.
    pub fn submit(self: &Arc<Self>, work: Work) -> Result {
        match self.capturing() {
            Some(capture) => capture.record(work),
            None => self.enqueue([work]).map(drop),
        }
    }

    /// Queues work and waits for it.
    pub fn run(self: &Arc<Self>, work: Work) -> Result {
        self.forbid_capture()?;
        self.enqueue([work])?.wait()
    }

    /// Queues work in a stream that is not capturing, and returns the point after it.
    pub fn enqueue(self: &Arc<Self>, work: impl IntoIterator<Item = Work>) -> Result<Point> {
        capture::check_implicit(self)?;
        let earlier = Self::all(|other| self.follows(other) && !other.is_idle());
        let fences = fences(self.context.id, self.green);
        // Work behind a fence finds the memory that is mapped when the fence opens.
        let stamp = if fences.is_empty() { serial() } else { u64::MAX };
        let earlier: Vec<_> = earlier.iter().map(Self::end).chain(fences).map(Work::from).collect();
        let mut queue = lock(&self.queue);
        for work in earlier.into_iter().chain(work) {
            queue.waiting.push_back((work, stamp));
            queue.submitted += 1;
        }
        let (count, backlog) = (queue.submitted, queue.submitted - queue.done);
        drop(queue);
        if backlog > QUEUE_DEPTH {
            Point { stream: self.clone(), count: count - QUEUE_DEPTH / 2 }.wait()?;
        }
        Ok(Point { stream: self.clone(), count })
    }

    /// Fails, and spoils the capture, if the stream is capturing.
    pub fn forbid_capture(&self) -> Result {
        self.capturing().map_or(Ok(()), |capture| capture.spoil(STREAM_CAPTURE_UNSUPPORTED))
    }

    /// The point that a synchronisation or a query asks about.
    pub fn frontier(self: &Arc<Self>) -> Result<Point> {
        self.forbid_capture()?;
        capture::check_unsafe_call()?;
        if self.role == Role::Legacy { self.enqueue([]) } else { Ok(self.end()) }
    }
}

/// Points that all later work of a context waits for, each with the context's id and its green context or null.
static FENCES: Mutex<Vec<(u64, Handle, Point)>> = Mutex::new(Vec::new());

/// Makes all later work of a context, or of one of its green contexts, wait for `point`.
pub fn add_fence(context: u64, green: Handle, point: Point) {
    lock(&FENCES).push((context, green, point));
}

/// What new work of any context may have to wait for.
pub fn all_fences() -> Vec<Point> {
    lock(&FENCES).iter().map(|(_, _, point)| point.clone()).collect()
}

/// What new work of a context, or of one of its green contexts, has to wait for.
pub fn fences(context: u64, green: Handle) -> Vec<Point> {
    let mut fences = lock(&FENCES);
    fences.retain(|(_, _, point)| lock(&point.stream.queue).done < point.count);
    let applying = fences.iter().filter(|fence| fence.0 == context && [0, green].contains(&fence.1));
    applying.map(|(_, _, point)| point.clone()).collect()
}

impl From<Point> for Work {
    fn from(point: Point) -> Self {
        Self::After(Arc::new(move || point.advance()))
    }
}

impl Point {
    /// Runs the work before this point, as far as it can go now.
    pub fn advance(&self) -> std::result::Result<(), Stall> {
        let stream = &self.stream;
        let mut queue = lock(&stream.queue);
        while queue.done < self.count {
            let next = if queue.running { None } else { queue.waiting.pop_front() };
            let Some((work, stamp)) = next else {
                drop(stream.progress.wait_timeout(queue, POLL));
                return ensure(lock(&stream.queue).done >= self.count, NOT_READY).map_err(|_| Stall::Busy);
            };
            queue.running = true;
            drop(queue);
            let outcome = work.run(&stream.context, stamp);
            queue = lock(&stream.queue);
            queue.running = false;
            if outcome.is_err() {
                queue.waiting.push_front((work, stamp));
                return outcome;
            }
            queue.done += 1;
            stream.progress.notify_all();
        }
        Ok(())
    }

    /// Like [`Point::advance`], but lets other streams run if one of them may write the awaited value.
    fn poll(&self) -> std::result::Result<(), Stall> {
        if self.advance() == Err(Stall::Waiting) {
            for stream in Stream::all(|stream| !stream.is_idle()) {
                let _ = stream.end().advance();
            }
        }
        self.advance()
    }

    pub fn query(&self) -> Result {
        let reached = self.poll().is_ok();
        self.stream.context.health().and(ensure(reached, NOT_READY))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result {
        while let Err(stall) = self.poll() {
            ensure(deadline.is_none_or(|deadline| Instant::now() < deadline), NOT_READY)?;
            if stall == Stall::Waiting {
                std::thread::sleep(POLL);
            }
        }
        Ok(())
    }

    pub fn wait(&self) -> Result {
        self.wait_until(None).and(self.stream.context.health())
    }
}

pub fn any_pending() -> bool {
    !Stream::all(|stream| !stream.is_idle()).is_empty()
}

/// Finishes the work that is queued in the `wanted` streams, or fails with `NOT_READY` at the deadline.
pub fn drain(wanted: impl Fn(&Stream) -> bool, deadline: Option<Instant>) -> Result {
    let ends: Vec<_> = Stream::all(wanted).iter().map(Stream::end).collect();
    // Newest stream first: a program that counts on an order that it did not ask for should not get it.
    ends.iter().rev().try_for_each(|end| end.wait_until(deadline))
}

/// Waits for all work of a context or, unless that is null, of one of its green contexts.
pub fn synchronize(context: &Context, green: Handle) -> Result {
    fences(context.id, green).iter().try_for_each(Point::wait)?;
    drain(|stream| stream.is_within(context.id, green), None)?;
    context.health()
}

pub struct Event {
    pub context: Arc<Context>,
    pub flags: u32,
    pub record: Mutex<Record>,
    /// Set once it is shared by CUDA IPC. Its latest record is then the one there.
    pub signal: OnceLock<Signal>,
}

/// An event's latest record.
#[derive(Clone)]
pub enum Record {
    Never,
    Queued { point: Point, time: Arc<OnceLock<Instant>> },
    Captured(Arc<Capture>),
}

pub static EVENTS: Table<Event> = Table::new();

/// Drops the streams and events of a context that has ended.
pub fn forget_context(id: u64) {
    for stream in Stream::all(|stream| stream.context.id == id) {
        stream.capturing().inspect(|capture| capture.close());
    }
    STREAMS.retain(|stream| stream.context.id != id);
    EVENTS.retain(|event| event.context.id != id);
}
