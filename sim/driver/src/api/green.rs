//! Green contexts. Their multiprocessors are only counted: what they share with their primary context is the point.

use super::context::{release_primary, retain_primary};
use crate::abi::{In, Out, entry_points};
use crate::context::{Context, GREEN};
use crate::devices::device;
use crate::error::{INVALID_CONTEXT, Result, valid};
use crate::stream::Stream;
use crate::table::{Handle, new_handle};

const MULTIPROCESSORS: u32 = 1;

/// `CUdevResource`.
#[repr(C)]
struct Resource {
    kind: u32,
    hidden: [u32; 23],
    count: u32,
    rest: [u32; 11],
}

fn resource(count: u32) -> Resource {
    Resource { kind: MULTIPROCESSORS, hidden: [0; 23], count, rest: [0; 11] }
}

fn check(green: Handle) -> Result<Handle> {
    GREEN.get(green).map(|_| green).map_err(|_| INVALID_CONTEXT)
}

entry_points! {
    EXPORTS: Gated;

    fn cuDeviceGetDevResource @ 12040: (ordinal: i32, out: Out<Resource>, kind: u32) {
        device(ordinal).and(valid(kind == MULTIPROCESSORS))?;
        out.set(resource(super::device::MULTIPROCESSORS as u32))
    }

    fn cuDevSmResourceSplitByCount @ 12040:
        (parts: Out<Resource>, count: Out<u32>, whole: In<Resource>, rest: Out<Resource>, _flags: u32, least: u32) {
        let (all, each) = (whole.get()?.count, least.max(1));
        valid(each <= all)?;
        if parts.required().is_err() {
            return count.set(all / each);
        }
        let made = count.get()?.min(all / each);
        (0..made as usize).for_each(|index| parts.at(index).set_optional(resource(each)));
        rest.set_optional(resource(all - made * each));
        count.set(made)
    }

    fn cuDevResourceGenerateDesc @ 12040: (out: Out<Handle>, resources: In<Resource>, count: u32) {
        valid(count > 0 && resources.get()?.kind == MULTIPROCESSORS)?;
        out.set(new_handle())
    }

    fn cuGreenCtxCreate @ 12040: (out: Out<Handle>, description: Handle, ordinal: i32, flags: u32) {
        valid(description != 0 && flags <= 1)?;
        out.set_with(|| {
            let handle = new_handle();
            GREEN.insert(handle, Context::get(retain_primary(device(ordinal)?)?)?);
            Ok(handle)
        })
    }

    fn cuGreenCtxDestroy @ 12040: (green: Handle) {
        release_primary(GREEN.remove(check(green)?)?.device)
    }

    fn cuCtxFromGreenCtx @ 12040: (out: Out<Handle>, green: Handle) {
        out.set(check(green)?)
    }

    fn cuGreenCtxStreamCreate @ 12050: (out: Out<Handle>, green: Handle, flags: u32, priority: i32) {
        valid(flags == 1)?;
        out.set_with(|| Stream::create(check(green)?, flags, priority.clamp(super::stream::GREATEST_PRIORITY, 0)))
    }
}
