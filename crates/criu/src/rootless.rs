//! Edits the images so that a CRIU without root can restore them: it can give the job no more than the caller has.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use rustix::process::{Resource, getegid, geteuid, getgroups, getrlimit};
use rustix::time::{ClockId, clock_gettime};

use crate::error::{Context, Error, Result};
use crate::images::{Image, core, ids, pstree};
use crate::proto::Message;
use crate::{Pid, proc};

const USERS: [u32; 4] = [1, 3, 5, 7];
const OWN_GROUPS: [u32; 4] = [2, 4, 6, 8];
const OTHER_GROUPS: u32 = 14;
/// In the order of their numbers.
const LIMITS: [Resource; 16] = {
    use Resource::*;
    [Cpu, Fsize, Data, Stack, Core, Rss, Nproc, Nofile, Memlock, As, Locks, Sigpending, Msgqueue, Nice, Rtprio, Rttime]
};

/// Fails unless the snapshot is of a job that this user has run without root.
pub(crate) fn check(images: &Path, processes: &Image) -> Result<()> {
    let root = processes.entries[0].number(pstree::PID);
    let thread = Image::read_single(images, &format!("core-{root}.img"))?.entries[0].nested(core::THREAD);
    let (theirs, ours) = (thread.nested(core::CREDENTIALS).number(USERS[1]), u64::from(geteuid().as_raw()));
    if theirs != ours {
        return Err(Error::Unsupported(format!(
            "the job ran as user {theirs}, and only that user or root can restore it"
        )));
    }
    if thread.number(core::SECCOMP_MODE) != 0 {
        return Err(Error::Unsupported("the job has a seccomp filter, so only root can restore it".into()));
    }
    Ok(())
}

/// The one group that the job's user namespace knows.
pub(crate) fn group() -> u64 {
    getegid().as_raw().into()
}

/// Gives the job the caller's groups, and no limit above the caller's hard ones.
pub(crate) fn adapt(processes: &Image, overlay: &Path, notes: &mut Vec<String>) -> Result<()> {
    let unknown = proc::text("/proc/sys/kernel/overflowgid").trim().parse().unwrap_or(65534);
    let groups = getgroups().unwrap_or_default().into_iter().map(|id| if id == getegid() { group() } else { unknown });
    let groups: Vec<u64> = groups.collect();
    for thread in ids(processes) {
        let mut image = Image::read_single(overlay, &format!("core-{thread}.img"))?;
        image.entries[0].edit_nested(core::THREAD, |details| {
            details.edit_nested(core::CREDENTIALS, |credentials| {
                OWN_GROUPS.iter().for_each(|field| _ = credentials.set(*field, group()));
                credentials.set_numbers(OTHER_GROUPS, &groups);
            });
        });
        image.entries[0].edit_nested(core::PROCESS, |process| {
            process.edit_nested(core::LIMITS, |limits| lower_limits(limits, notes));
        });
        image.write(overlay)?;
    }
    adapt_deleted_files(overlay)
}

fn lower_limits(limits: &mut Message, notes: &mut Vec<String>) {
    const SOFT: u32 = 1;
    const HARD: u32 = 2;
    let mut resources = LIMITS.into_iter();
    limits.edit_nested(1, |limit| {
        let Some((resource, Some(most))) = resources.next().map(|it| (it, getrlimit(it).maximum)) else { return };
        let note = format!("the job's limit {resource:?} is lowered to this command's hard limit, {most}");
        notes.extend((limit.number(SOFT) > most && !notes.contains(&note)).then_some(note));
        [SOFT, HARD].into_iter().for_each(|field| _ = limit.set(field, limit.number(field).min(most)));
    });
}

/// CRIU gives each deleted file and memfd its old group, and fails on any but the caller's.
fn adapt_deleted_files(overlay: &Path) -> Result<()> {
    const MEMFD_GROUP: u32 = 3;
    const GHOST_GROUP: u32 = 2;
    let mut memfds = Image::read_optional(overlay, "memfd.img")?;
    memfds.entries.iter_mut().for_each(|memfd| _ = memfd.set(MEMFD_GROUP, group()));
    memfds.write(overlay)?;
    let names = fs::read_dir(overlay).cannot(|| format!("list {}", overlay.display()))?.flatten();
    for name in names.filter_map(|it| it.file_name().into_string().ok()).filter(|it| it.starts_with("ghost-file-")) {
        // Its contents follow, and may be large.
        let mut head = Vec::new();
        let read = File::open(overlay.join(&name)).and_then(|file| file.take(8192).read_to_end(&mut head));
        read.cannot(|| format!("read {name}"))?;
        if Image::parse(&name, &head, 1).is_none_or(|it| it.entries.iter().any(|it| it.number(GHOST_GROUP) != group()))
        {
            let mut ghost = Image::read_single(overlay, &name)?;
            ghost.entries[0].set(GHOST_GROUP, group());
            ghost.write(overlay)?;
        }
    }
    Ok(())
}

/// The text for `timens_offsets` with which the job's clocks go on from the snapshot. CRIU sets them only for root.
pub(crate) fn clock_offsets(images: &Path, root: Pid) -> Result<String> {
    const TIME_NAMESPACE: u32 = 12;
    // A job that shared the clocks of its dump has them under the number 0.
    let id = Image::read_single(images, &format!("ids-{root}.img"))?.entries[0].number(TIME_NAMESPACE);
    let mut saved = Image::read_optional(images, &format!("timens-{id}.img"))?.entries;
    saved.extend(Image::read_optional(images, "timens-0.img")?.entries);
    let (own, mut text) = (proc::text("/proc/self/timens_offsets"), String::new());
    let clocks = [(1, "monotonic", ClockId::Monotonic), (2, "boottime", ClockId::Boottime)];
    for (field, name, clock) in clocks.into_iter().filter(|_| !saved.is_empty()) {
        const SECOND: i64 = 1_000_000_000;
        let (then, now) = (saved[0].nested(field), clock_gettime(clock));
        let ours = own.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
        let ours: i64 = ours.split_whitespace().zip([SECOND, 1]).map(|(it, unit)| it.parse().unwrap_or(0) * unit).sum();
        let offset = ours + (then.number(1) as i64 - now.tv_sec) * SECOND + then.number(2) as i64 - now.tv_nsec;
        text += &format!("{} {} {}\n", clock as i32, offset.div_euclid(SECOND), offset.rem_euclid(SECOND));
    }
    Ok(text)
}
