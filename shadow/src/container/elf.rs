//! Just enough of 64-bit little-endian ELF to find a file's length and a section.

use super::{ImageLen, field};
use crate::Error;

pub(super) const MAGIC: [u8; 4] = *b"\x7fELF";
/// Where `ptxas -lineinfo`, which Triton uses, keeps the PTX: one NUL-terminated string per line.
pub(super) const PTX_SECTION: &str = ".nv_debug_ptx_txt";

const HEADER: usize = 64;
const SECTION_HEADER: usize = 64;
const PROGBITS: usize = 1;
const STRTAB: usize = 3;

/// Where the section headers lie.
fn table(file: &[u8]) -> Option<std::ops::Range<usize>> {
    if file.get(4..6)? != [2, 1] || field(file, 0x3a, 2)? != SECTION_HEADER {
        return None;
    }
    let start = field(file, 0x28, 8)?;
    Some(start..start.checked_add(field(file, 0x3c, 2)? * SECTION_HEADER)?)
}

fn extent(header: &[u8]) -> Option<std::ops::Range<usize>> {
    let start = field(header, 0x18, 8)?;
    Some(start..start.checked_add(field(header, 0x20, 8)?)?)
}

pub(super) fn len(prefix: &[u8]) -> Option<ImageLen> {
    if prefix.len() < HEADER {
        return Some(ImageLen::Need(HEADER));
    }
    let table = table(prefix)?;
    let Some(headers) = prefix.get(table.clone()) else { return Some(ImageLen::Need(table.end)) };
    let segments_end = field(prefix, 0x20, 8)?.checked_add(field(prefix, 0x36, 2)? * field(prefix, 0x38, 2)?)?;
    let mut end = table.end.max(segments_end).max(HEADER);
    for header in headers.chunks(SECTION_HEADER) {
        // Some of NVIDIA's own section types have a size but no bytes in the file.
        if (PROGBITS..=STRTAB).contains(&field(header, 4, 4)?) {
            end = end.max(extent(header)?.end);
        }
    }
    Some(ImageLen::Known(end))
}

/// The contents of the section `name` of an ELF file, such as `.nv_fatbin` of a shared library.
pub fn elf_section<'a>(file: &'a [u8], name: &str) -> Result<Option<&'a [u8]>, Error> {
    let search = || {
        let mut headers = file.get(table(file).filter(|_| file.starts_with(&MAGIC))?)?.chunks(SECTION_HEADER);
        let names = file.get(extent(headers.clone().nth(field(file, 0x3e, 2)?)?)?)?;
        let is_wanted = |header: &&[u8]| {
            let rest = field(header, 0, 4).and_then(|at| names.get(at..)?.strip_prefix(name.as_bytes()));
            rest.is_some_and(|rest| rest.first() == Some(&0))
        };
        match headers.find(is_wanted) {
            Some(header) => file.get(extent(header)?).map(Some),
            None => Some(None),
        }
    };
    search().ok_or_else(|| Error::malformed("the ELF file is truncated, damaged or not 64-bit"))
}
