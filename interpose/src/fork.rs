//! Forked children, which cannot use CUDA and must not hold on to their parent's GPU.

use std::ffi::c_void;
use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};

use gpunap_os::descriptors;

use crate::memory::marks;

const DEVICES: &str = "/dev/nvidia";

static IS_CHILD: AtomicBool = AtomicBool::new(false);

/// Whether this process was forked from one that had initialised CUDA.
#[inline]
pub fn is_child() -> bool {
    IS_CHILD.load(Ordering::Relaxed)
}

/// Installs the fork handlers.
///
/// # Safety
/// Call it once.
pub unsafe fn watch() {
    extern "C" fn in_child() {
        // A child may have opened the devices for itself, through NVML, and its own children keep those.
        if !IS_CHILD.swap(true, Ordering::Relaxed) {
            let _ = std::panic::catch_unwind(shed_devices);
        }
    }
    // SAFETY: a child has none of our threads and its calls pass through, so it touches no guarded descriptor.
    unsafe {
        descriptors::close_in_children();
        libc::pthread_atfork(None, None, Some(in_child));
    }
}

/// Puts placeholders where the driver's descriptors and mappings were. The driver's checkpoint closes only the
/// parent's, and CRIU cannot dump a DataLoader worker that still has them.
fn shed_devices() -> std::io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    for entry in fs::read_dir("/proc/self/fd")?.flatten() {
        let is_device = fs::read_link(entry.path()).is_ok_and(|target| target.to_string_lossy().starts_with(DEVICES));
        let number = entry.file_name().to_str().and_then(|name| name.parse().ok());
        // What the application has exported may be meant for a program that this child is about to start.
        if let Some(number) = number.filter(|&number| is_device && marks::exporter(number).is_none()) {
            // SAFETY: the descriptor is the driver's, which does not work in a child. Its number stays taken.
            unsafe { libc::dup3(null.as_raw_fd(), number, libc::O_CLOEXEC) };
        }
    }
    for line in String::from_utf8_lossy(&fs::read("/proc/self/maps")?).lines() {
        let mut fields = line.split_whitespace();
        let range = fields.next().and_then(|range| range.split_once('-'));
        let parse = |hex| usize::from_str_radix(hex, 16).ok();
        if let Some((start, end)) = range.and_then(|(start, end)| parse(start).zip(parse(end)))
            && fields.nth(4).is_some_and(|path| path.starts_with(DEVICES))
        {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED | libc::MAP_NORESERVE;
            // SAFETY: the mapping is the driver's, as above. Its addresses stay taken and accessible.
            unsafe { libc::mmap(start as *mut c_void, end - start, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0) };
        }
    }
    Ok(())
}
