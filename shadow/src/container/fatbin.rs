//! The fatbin container. NVIDIA does not document it; the layout is read off nvcc's output.
//!
//! ```text
//! file    0 magic:4   4 version:2   6 header size:2   8 size of the entries:8
//! entry   0 kind:2    4 header size:4   8 padded size:8   16 compressed size:4   28 architecture:4
//!         40 flags:8  56 decompressed size:8
//! ```

use std::io::Read;

use super::{ImageLen, field};
use crate::{Error, limits};

pub(super) const MAGIC: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();

const HEADER: usize = 16;
const ENTRY_HEADER: usize = 48;
const KIND_PTX: usize = 1;
const KIND_CUBIN: usize = 2;
const FLAG_LZ4: usize = 0x2000;
const FLAG_ZSTD: usize = 0x8000;
const FLAG_SPECIFIC: usize = 0x10_0000;
const FLAG_FAMILY: usize = 0x20_0000;

/// The suffix of an architecture: none, `f` or `a`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Reach {
    Portable,
    Family,
    Specific,
}

/// An architecture such as sm_90a. The driver prefers the greater.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Arch {
    version: u32,
    reach: Reach,
}

impl Arch {
    /// Whether a device can run a cubin of this architecture.
    pub(super) fn runs_on(self, sm: u32) -> bool {
        self.version / 10 == sm / 10 && self.compiles_for(sm)
    }

    /// Whether the driver can compile PTX of this architecture for a device.
    pub(super) fn compiles_for(self, sm: u32) -> bool {
        match self.reach {
            Reach::Portable => self.version <= sm,
            Reach::Family => self.version <= sm && self.version / 10 == sm / 10,
            Reach::Specific => self.version == sm,
        }
    }
}

/// How a text is stored.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    Plain,
    /// With NUL in place of each line end.
    Lines,
    Lz4 {
        size: usize,
    },
    Zstd {
        size: usize,
    },
}

impl Packing {
    pub(super) fn unpack(self, bytes: &[u8]) -> Result<Vec<u8>, Error> {
        let damaged = |cause: &dyn std::fmt::Display| Error::malformed(format!("cannot decompress the PTX: {cause}"));
        if let Self::Lz4 { size } | Self::Zstd { size } = self {
            Error::check_limit(size, limits::PTX_BYTES, "bytes of PTX")?;
        }
        let mut text = match self {
            Self::Plain => bytes.to_vec(),
            Self::Lines => bytes.iter().map(|&byte| if byte == 0 { b'\n' } else { byte }).collect(),
            // A byte of LZ4 yields at most 255, so a false size cannot make us allocate much.
            Self::Lz4 { size } => {
                lz4_flex::block::decompress(bytes, size.min(bytes.len() * 255)).map_err(|error| damaged(&error))?
            }
            Self::Zstd { size } => {
                let decoder = ruzstd::decoding::StreamingDecoder::new(bytes).map_err(|error| damaged(&error))?;
                let mut text = Vec::new();
                decoder.take(size as u64 + 1).read_to_end(&mut text).map_err(|error| damaged(&error))?;
                text
            }
        };
        if matches!(self, Self::Lz4 { size } | Self::Zstd { size } if size != text.len()) {
            return Err(damaged(&"it has another size than its header says"));
        }
        if let Ok(terminated) = std::ffi::CStr::from_bytes_until_nul(&text) {
            text.truncate(terminated.count_bytes());
        }
        Ok(text)
    }
}

/// PTX or a cubin.
pub(super) struct Entry<'a> {
    pub is_ptx: bool,
    pub arch: Arch,
    pub packing: Packing,
    pub bytes: &'a [u8],
}

fn body(prefix: &[u8]) -> Option<std::ops::Range<usize>> {
    let start = field(prefix, 6, 2).filter(|&size| size >= HEADER)?;
    Some(start..start.checked_add(field(prefix, 8, 8)?)?)
}

pub(super) fn len(prefix: &[u8]) -> Option<ImageLen> {
    Some(if prefix.len() < HEADER { ImageLen::Need(HEADER) } else { ImageLen::Known(body(prefix)?.end) })
}

pub(super) fn entries(image: &[u8]) -> Result<Vec<Entry<'_>>, Error> {
    let damaged = || Error::malformed("the fatbin is truncated or damaged");
    let mut rest = body(image).and_then(|body| image.get(body)).ok_or_else(damaged)?;
    let mut entries = Vec::new();
    let mut count = 0;
    while !rest.is_empty() {
        count += 1;
        Error::check_limit(count, limits::FATBIN_ENTRIES, "fatbin entries")?;
        let (kind, entry) = take_entry(&mut rest).ok_or_else(damaged)?;
        if kind == KIND_PTX || kind == KIND_CUBIN {
            entries.push(entry);
        }
    }
    Ok(entries)
}

fn take_entry<'a>(rest: &mut &'a [u8]) -> Option<(usize, Entry<'a>)> {
    let (header, tail) = rest.split_at_checked(field(rest, 4, 4).filter(|&size| size >= ENTRY_HEADER)?)?;
    let (padded, tail) = tail.split_at_checked(field(header, 8, 8)?)?;
    *rest = tail;
    let (kind, flags) = (field(header, 0, 2)?, field(header, 40, 8)?);
    let packing = match flags {
        _ if flags & FLAG_ZSTD != 0 => Packing::Zstd { size: field(header, 56, 8)? },
        _ if flags & FLAG_LZ4 != 0 => Packing::Lz4 { size: field(header, 56, 8)? },
        _ => Packing::Plain,
    };
    let reach = match flags {
        _ if flags & FLAG_SPECIFIC != 0 => Reach::Specific,
        _ if flags & FLAG_FAMILY != 0 => Reach::Family,
        _ => Reach::Portable,
    };
    let bytes = if packing == Packing::Plain { padded } else { padded.get(..field(header, 16, 4)?)? };
    let arch = Arch { version: field(header, 28, 4)? as u32, reach };
    Some((kind, Entry { is_ptx: kind == KIND_PTX, arch, packing, bytes }))
}
