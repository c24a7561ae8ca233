//! Events: of streams, of whole contexts, and shared by CUDA IPC.

use std::sync::{Arc, Mutex, OnceLock};

use crate::abi::{Out, entry_points};
use crate::block::Name;
use crate::context::{Context, green};
use crate::error::{CAPTURED_EVENT, INVALID_HANDLE, INVALID_VALUE, NOT_READY, Result, ensure, valid};
use crate::error::{
    STREAM_CAPTURE_IMPLICIT, STREAM_CAPTURE_ISOLATION, STREAM_CAPTURE_MERGE, STREAM_CAPTURE_UNSUPPORTED,
};
use crate::signal::Signal;
use crate::stream::capture;
use crate::stream::{self, EVENTS, Event, Point, Record, Role, Stream};
use crate::table::{Handle, lock};
use crate::work::Work;

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

/// `CUipcEventHandle`.
#[repr(C)]
struct IpcHandle(Name, u64);

fn create(flags: u32, signal: OnceLock<Signal>) -> Result<Handle> {
    Ok(EVENTS.add(Event { context: Context::current()?, flags, record: Mutex::new(Record::Never), signal }))
}

fn record(event: Handle, stream: Handle) -> Result {
    let (event, stream) = (EVENTS.get(event)?, Stream::get(stream)?);
    ensure(event.context.id == stream.context.id, INVALID_HANDLE)?;
    let record = match stream.capturing() {
        Some(capture) => Record::Captured(capture),
        None => {
            let time = Arc::new(OnceLock::new());
            let signal = event.signal.get().map(|signal| Work::Signal(signal.clone(), signal.record()));
            Record::Queued { point: stream.enqueue(signal.into_iter().chain([Work::Timestamp(time.clone())]))?, time }
        }
    };
    *lock(&event.record) = record;
    Ok(())
}

/// Runs `queue` with a stream of the context `owner` that nothing else knows of or waits for.
fn in_new_stream<T>(owner: Handle, queue: impl FnOnce(Handle) -> Result<T>) -> Result<T> {
    let stream = Stream::create(owner, 1, 0)?;
    let outcome = queue(stream);
    Stream::destroy(stream).and(outcome)
}

fn record_context(owner: Handle, event: Handle) -> Result {
    let id = Context::get(owner)?.id;
    capture::check_context(id)?;
    let ends: Vec<_> = Stream::all(|stream| stream.is_within(id, green(owner))).iter().map(Stream::end).collect();
    in_new_stream(owner, |stream| {
        Stream::get(stream)?.enqueue(ends.into_iter().map(Work::from))?;
        record(event, stream)
    })
}

fn hold_back_context(owner: Handle, event: Handle) -> Result {
    let id = Context::get(owner)?.id;
    capture::check_context(id)?;
    match latest(event)? {
        Record::Never => {}
        Record::Queued { point, .. } => stream::add_fence(id, green(owner), point),
        Record::Captured(capture) => capture.spoil(STREAM_CAPTURE_UNSUPPORTED)?,
    }
    Ok(())
}

fn latest(event: Handle) -> Result<Record> {
    let event = EVENTS.get(event)?;
    let Some(signal) = event.signal.get() else { return Ok(lock(&event.record).clone()) };
    let wait = Work::Await(signal.clone(), signal.latest());
    let point = Stream::unlisted(event.context.clone()).enqueue([wait])?;
    Ok(Record::Queued { point, time: Arc::default() })
}

/// Asks `question` of the point at which an event was recorded, if it was.
fn ask(event: Handle, question: fn(&Point) -> Result) -> Result {
    match latest(event)? {
        Record::Never => Ok(()),
        Record::Queued { point, .. } => capture::check_unsafe_call().and_then(|()| question(&point)),
        Record::Captured(capture) => capture.spoil(CAPTURED_EVENT),
    }
}

fn wait_for_event(stream: &Arc<Stream>, event: Handle) -> Result {
    match (latest(event)?, stream.capturing()) {
        (Record::Never, _) => Ok(()),
        (Record::Queued { point, .. }, None) => stream.submit(point.into()),
        (Record::Queued { .. }, Some(capture)) => capture.spoil(STREAM_CAPTURE_ISOLATION),
        (Record::Captured(theirs), _) if theirs.is_closed() => Err(INVALID_VALUE),
        (Record::Captured(theirs), None) if stream.role == Role::Legacy => theirs.spoil(STREAM_CAPTURE_IMPLICIT),
        (Record::Captured(theirs), None) => {
            *lock(&stream.capture) = Some(theirs);
            Ok(())
        }
        (Record::Captured(theirs), Some(ours)) if theirs.id == ours.id => Ok(()),
        (Record::Captured(_), Some(ours)) => ours.spoil(STREAM_CAPTURE_MERGE),
    }
}

entry_points! {
    EXPORTS: Gated;

    fn cuStreamWaitEvent @ 3020 | cuStreamWaitEvent_ptsz @ 7000: (stream: Handle, event: Handle, flags: u32) {
        valid(flags <= 1)?;
        wait_for_event(&Stream::get(stream)?, event)
    }

    fn cuCtxRecordEvent @ 12050 | cuGreenCtxRecordEvent @ 12040: (context: Handle, event: Handle) {
        record_context(context, event)
    }

    fn cuCtxWaitEvent @ 12050 | cuGreenCtxWaitEvent @ 12040: (context: Handle, event: Handle) {
        hold_back_context(context, event)
    }

    fn cuIpcGetEventHandle @ 4010: (out: Out<IpcHandle>, handle: Handle) {
        let event = EVENTS.get(handle)?;
        valid(event.flags & INTERPROCESS != 0)?;
        ensure(!event.signal.get().is_some_and(Signal::is_imported), INVALID_HANDLE)?;
        if event.signal.get().is_none() {
            let signal = Signal::new(event.context.device)?;
            if let Record::Queued { point, .. } = latest(handle)? {
                let pending = [point.into(), Work::Signal(signal.clone(), signal.record())];
                in_new_stream(event.context.handle, |stream| Stream::get(stream)?.enqueue(pending))?;
            }
            let _ = event.signal.set(signal);
        }
        out.set(IpcHandle(event.signal.get().ok_or(INVALID_VALUE)?.name()?, 0))
    }

    fn cuIpcOpenEventHandle @ 4010: (out: Out<Handle>, handle: IpcHandle) {
        out.set_with(|| create(INTERPROCESS | DISABLE_TIMING, Signal::open(&handle.0)?.into()))
    }

    fn cuEventCreate @ 2000: (out: Out<Handle>, flags: u32) {
        Context::current()?;
        valid(flags < 8 && flags & (INTERPROCESS | DISABLE_TIMING) != INTERPROCESS)?;
        out.set_with(|| create(flags, OnceLock::new()))
    }

    fn cuEventDestroy @ 2000 | cuEventDestroy_v2 @ 4000: (event: Handle) {
        EVENTS.remove(event).map(drop)
    }

    fn cuEventRecord @ 2000 | cuEventRecord_ptsz @ 7000: (event: Handle, stream: Handle) {
        record(event, stream)
    }

    fn cuEventRecordWithFlags @ 11010 | cuEventRecordWithFlags_ptsz @ 11010:
        (event: Handle, stream: Handle, flags: u32) {
        valid(flags <= 1)?;
        record(event, stream)
    }

    fn cuEventQuery @ 2000: (event: Handle) {
        ask(event, Point::query)
    }

    fn cuEventSynchronize @ 2000: (event: Handle) {
        ask(event, Point::wait)
    }

    fn cuEventElapsedTime @ 2000 | cuEventElapsedTime_v2 @ 12080: (milliseconds: Out<f32>, start: Handle, end: Handle) {
        let time = |event| match latest(event)? {
            Record::Queued { time, .. } if EVENTS.get(event)?.flags & DISABLE_TIMING == 0 => {
                time.get().copied().ok_or(NOT_READY)
            }
            _ => Err(INVALID_HANDLE),
        };
        let (start, end) = (time(start)?, time(end)?);
        milliseconds.set(((end - start).as_secs_f32() - (start - end).as_secs_f32()) * 1000.0)
    }
}
