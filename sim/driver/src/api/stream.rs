//! Streams, events, host functions and stream memory operations.

use std::sync::{Arc, Mutex, OnceLock};

use crate::abi::{Out, entry_points};
use crate::capture;
use crate::context::Context;
use crate::error::{CAPTURED_EVENT, INVALID_HANDLE, INVALID_VALUE, NOT_READY, Result, ensure, valid};
use crate::error::{STREAM_CAPTURE_IMPLICIT, STREAM_CAPTURE_ISOLATION, STREAM_CAPTURE_MERGE};
use crate::space::space;
use crate::stream::{EVENTS, Event, Point, Record, Role, Stream};
use crate::table::{Handle, lock};
use crate::work::{HostFunction, StreamCallback, Word, Work};

pub const GREATEST_PRIORITY: i32 = -5;
const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

fn record(event: Handle, stream: Handle) -> Result {
    let (event, stream) = (EVENTS.get(event)?, Stream::get(stream)?);
    ensure(event.context.id == stream.context.id, INVALID_HANDLE)?;
    let record = match stream.capturing() {
        Some(capture) => Record::Captured(capture),
        None => {
            let time = Arc::new(OnceLock::new());
            Record::Queued { point: stream.enqueue([Work::Timestamp(time.clone())])?, time }
        }
    };
    *lock(&event.record) = record;
    Ok(())
}

fn latest(event: Handle) -> Result<Record> {
    Ok(lock(&EVENTS.get(event)?.record).clone())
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
        (Record::Queued { point, .. }, None) => stream.submit(Work::After(point)),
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

fn word(address: u64, size: u64, write: bool) -> Result<Word> {
    valid(address.is_multiple_of(size) && space().copyable(address, size, write)).map(|()| Word { address, size })
}

fn wait_value(stream: Handle, address: u64, value: u64, size: u64, flags: u32) -> Result {
    let stream = Stream::get(stream)?;
    valid(flags <= 3)?;
    stream.submit(Work::WaitValue { word: word(address, size, false)?, value, comparison: flags })
}

fn write_value(stream: Handle, address: u64, value: u64, size: u64, flags: u32) -> Result {
    let stream = Stream::get(stream)?;
    valid(flags <= 1)?;
    stream.submit(Work::WriteValue { word: word(address, size, true)?, value })
}

entry_points! {
    EXPORTS: Gated;

    fn cuStreamCreate @ 2000: (out: Out<Handle>, flags: u32) {
        out.set_with(|| Stream::create(flags, 0))
    }

    fn cuStreamCreateWithPriority @ 5050: (out: Out<Handle>, flags: u32, priority: i32) {
        out.set_with(|| Stream::create(flags, priority.clamp(GREATEST_PRIORITY, 0)))
    }

    fn cuStreamDestroy @ 2000 | cuStreamDestroy_v2 @ 4000: (stream: Handle) {
        Stream::destroy(stream)
    }

    fn cuStreamGetFlags @ 5050 | cuStreamGetFlags_ptsz @ 7000: (stream: Handle, out: Out<u32>) {
        out.set(Stream::get(stream)?.flags)
    }

    fn cuStreamGetPriority @ 5050 | cuStreamGetPriority_ptsz @ 7000: (stream: Handle, out: Out<i32>) {
        out.set(Stream::get(stream)?.priority)
    }

    fn cuStreamGetId @ 12000 | cuStreamGetId_ptsz @ 12000: (stream: Handle, out: Out<u64>) {
        out.set(Stream::get(stream)?.id)
    }

    fn cuStreamGetDevice @ 12080 | cuStreamGetDevice_ptsz @ 12080: (stream: Handle, out: Out<i32>) {
        out.set(Stream::get(stream)?.context.device as i32)
    }

    fn cuStreamGetCtx @ 9020 | cuStreamGetCtx_ptsz @ 9020: (stream: Handle, out: Out<Handle>) {
        out.set(Stream::get(stream)?.context.handle)
    }

    fn cuStreamGetCtx_v2 @ 12050 | cuStreamGetCtx_v2_ptsz @ 12050:
        (stream: Handle, out: Out<Handle>, green: Out<Handle>) {
        green.set_optional(0);
        out.set(Stream::get(stream)?.context.handle)
    }

    fn cuStreamSynchronize @ 2000 | cuStreamSynchronize_ptsz @ 7000: (stream: Handle) {
        Stream::get(stream)?.frontier()?.wait()
    }

    fn cuStreamQuery @ 2000 | cuStreamQuery_ptsz @ 7000: (stream: Handle) {
        Stream::get(stream)?.frontier()?.query()
    }

    fn cuStreamWaitEvent @ 3020 | cuStreamWaitEvent_ptsz @ 7000: (stream: Handle, event: Handle, flags: u32) {
        valid(flags <= 1)?;
        wait_for_event(&Stream::get(stream)?, event)
    }

    fn cuLaunchHostFunc @ 10000 | cuLaunchHostFunc_ptsz @ 10000:
        (stream: Handle, function: Option<HostFunction>, data: usize) {
        Stream::get(stream)?.submit(Work::Host(function.ok_or(INVALID_VALUE)?, data))
    }

    fn cuStreamAddCallback @ 5000 | cuStreamAddCallback_ptsz @ 7000:
        (handle: Handle, function: Option<StreamCallback>, data: usize, flags: u32) {
        let stream = Stream::get(handle)?;
        valid(flags == 0).and_then(|()| stream.forbid_capture())?;
        stream.submit(Work::Callback(function.ok_or(INVALID_VALUE)?, handle, data))
    }

    fn cuStreamWaitValue32 @ 8000 | cuStreamWaitValue32_ptsz @ 8000
        | cuStreamWaitValue32_v2 @ 11070 | cuStreamWaitValue32_v2_ptsz @ 11070:
        (stream: Handle, address: u64, value: u32, flags: u32) {
        wait_value(stream, address, value.into(), 4, flags)
    }

    fn cuStreamWaitValue64 @ 9000 | cuStreamWaitValue64_ptsz @ 9000
        | cuStreamWaitValue64_v2 @ 11070 | cuStreamWaitValue64_v2_ptsz @ 11070:
        (stream: Handle, address: u64, value: u64, flags: u32) {
        wait_value(stream, address, value, 8, flags)
    }

    fn cuStreamWriteValue32 @ 8000 | cuStreamWriteValue32_ptsz @ 8000
        | cuStreamWriteValue32_v2 @ 11070 | cuStreamWriteValue32_v2_ptsz @ 11070:
        (stream: Handle, address: u64, value: u32, flags: u32) {
        write_value(stream, address, value.into(), 4, flags)
    }

    fn cuStreamWriteValue64 @ 9000 | cuStreamWriteValue64_ptsz @ 9000
        | cuStreamWriteValue64_v2 @ 11070 | cuStreamWriteValue64_v2_ptsz @ 11070:
        (stream: Handle, address: u64, value: u64, flags: u32) {
        write_value(stream, address, value, 8, flags)
    }

    fn cuEventCreate @ 2000: (out: Out<Handle>, flags: u32) {
        let context = Context::current()?;
        valid(flags < 8 && flags & (INTERPROCESS | DISABLE_TIMING) != INTERPROCESS)?;
        out.set_with(|| Ok(EVENTS.add(Event { context, flags, record: Mutex::new(Record::Never) })))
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
