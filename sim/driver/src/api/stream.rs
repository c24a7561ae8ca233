//! Streams, host functions and stream memory operations.

use crate::abi::{Out, entry_points};
use crate::context::top;
use crate::error::{INVALID_VALUE, Result, valid};
use crate::space::space;
use crate::stream::Stream;
use crate::table::Handle;
use crate::work::{HostFunction, StreamCallback, Word, Work};

pub const GREATEST_PRIORITY: i32 = -5;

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
        out.set_with(|| Stream::create(top(), flags, 0))
    }

    fn cuStreamCreateWithPriority @ 5050: (out: Out<Handle>, flags: u32, priority: i32) {
        out.set_with(|| Stream::create(top(), flags, priority.clamp(GREATEST_PRIORITY, 0)))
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
        let stream = Stream::get(stream)?;
        out.set(if stream.green == 0 { stream.context.handle } else { stream.green })
    }

    fn cuStreamGetCtx_v2 @ 12050 | cuStreamGetCtx_v2_ptsz @ 12050:
        (stream: Handle, out: Out<Handle>, green: Out<Handle>) {
        green.set_optional(Stream::get(stream)?.green);
        out.set(Stream::get(stream)?.context.handle)
    }

    fn cuStreamSynchronize @ 2000 | cuStreamSynchronize_ptsz @ 7000: (stream: Handle) {
        Stream::get(stream)?.frontier()?.wait()
    }

    fn cuStreamQuery @ 2000 | cuStreamQuery_ptsz @ 7000: (stream: Handle) {
        Stream::get(stream)?.frontier()?.query()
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
}
