//! Finds the PTX in a module image: text, a fatbin or a cubin.

mod elf;
mod fatbin;

pub use elf::elf_section;

use crate::{Error, Ptx, limits};
use fatbin::{Arch, Packing};

const WRAPPER_MAGIC: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();

/// What the first bytes of an image say about its length.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ImageLen {
    /// The image has at least this many bytes: ask again with that many.
    Need(usize),
    /// The image has this many bytes.
    Known(usize),
    /// The image is text, and ends at its first NUL.
    Text,
    /// This is the CUDA runtime's wrapper: the pointer at byte 8 leads to the image.
    Wrapper,
    /// The header makes no sense, or the image is over [`limits::IMAGE_BYTES`].
    Invalid,
}

/// Tells an image's length from its first bytes, for a caller that has only a pointer.
///
/// Start with an empty slice. No step asks for a byte that a well-formed image with this beginning could lack.
pub fn image_len(prefix: &[u8]) -> ImageLen {
    let seen = &prefix[..prefix.len().min(4)];
    let Some(magic) = [fatbin::MAGIC, elf::MAGIC, WRAPPER_MAGIC].into_iter().find(|magic| magic.starts_with(seen))
    else {
        return ImageLen::Text;
    };
    let answer = match magic {
        // No magic number holds a NUL, so even text has one more byte.
        _ if seen.len() < 4 => Some(ImageLen::Need(seen.len() + 1)),
        fatbin::MAGIC => fatbin::len(prefix),
        elf::MAGIC => elf::len(prefix),
        _ => Some(ImageLen::Wrapper),
    };
    match answer {
        Some(ImageLen::Need(len) | ImageLen::Known(len)) if len > limits::IMAGE_BYTES => ImageLen::Invalid,
        answer => answer.unwrap_or(ImageLen::Invalid),
    }
}

/// The little-endian number of `size` bytes at `offset`.
fn field(bytes: &[u8], offset: usize, size: usize) -> Option<usize> {
    let mut word = [0; 8];
    word[..size].copy_from_slice(bytes.get(offset..)?.get(..size)?);
    usize::try_from(u64::from_le_bytes(word)).ok()
}

/// One PTX text as it was stored.
#[derive(Debug)]
struct Source {
    /// `None` outside a fatbin, where the PTX is the only code there is.
    arch: Option<Arch>,
    /// Whether the driver can compile it, which it cannot with the copy inside a cubin.
    compilable: bool,
    packing: Packing,
    bytes: Option<Box<[u8]>>,
}

/// The PTX of one module, copied out of its image but neither decompressed nor parsed.
#[derive(Debug)]
pub struct Module {
    sources: Vec<Source>,
    cubins: Vec<Arch>,
}

impl Module {
    /// Copies the PTX out of `image`. With the device's `sm` version (90 for 9.0), only the entry that
    /// [`open`](Self::open) will want is kept.
    pub fn capture(image: &[u8], sm: Option<u32>) -> Result<Self, Error> {
        let mut module = Self { sources: Vec::new(), cubins: Vec::new() };
        let mut found = Vec::new();
        let mut offer = |arch, compilable, packing, bytes| {
            module.sources.push(Source { arch, compilable, packing, bytes: None });
            found.push(bytes);
        };
        if image.starts_with(&fatbin::MAGIC) {
            for entry in fatbin::entries(image)? {
                if entry.is_ptx {
                    offer(Some(entry.arch), true, entry.packing, entry.bytes);
                    continue;
                }
                module.cubins.push(entry.arch);
                if let (Packing::Plain, Ok(Some(lines))) = (entry.packing, elf_section(entry.bytes, elf::PTX_SECTION)) {
                    offer(Some(entry.arch), false, Packing::Lines, lines);
                }
            }
        } else if image.starts_with(&elf::MAGIC) {
            offer(None, false, Packing::Lines, elf_section(image, elf::PTX_SECTION)?.ok_or(Error::NoPtx)?);
        } else {
            offer(None, true, Packing::Plain, image);
        }
        let (wanted, _) = module.choose(sm).ok_or(Error::NoPtx)?;
        let mut kept = 0;
        for (index, bytes) in found.into_iter().enumerate().filter(|(index, _)| sm.is_none() || *index == wanted) {
            kept += bytes.len();
            Error::check_limit(kept, limits::PTX_BYTES, "bytes of PTX")?;
            module.sources[index].bytes = Some(bytes.into());
        }
        Ok(module)
    }

    /// The bytes that this value holds on to.
    pub fn stored_bytes(&self) -> usize {
        self.sources.iter().filter_map(|source| source.bytes.as_ref()).map(|bytes| bytes.len()).sum()
    }

    /// Whether a device of version `sm` runs code built from this PTX. If not, there is no use in opening it.
    pub fn is_what_runs(&self, sm: u32) -> bool {
        self.choose(Some(sm)).is_some_and(|(_, runs)| runs)
    }

    /// Decompresses and indexes the PTX that best describes the code that a device of version `sm` runs.
    /// Without a device, it takes the newest PTX and assumes that this is what runs.
    pub fn open(&self, sm: Option<u32>) -> Result<Ptx, Error> {
        let (index, runs) = self.choose(sm).ok_or(Error::NoPtx)?;
        let source = &self.sources[index];
        let bytes = source.bytes.as_ref().ok_or(Error::NoPtx)?;
        Ptx::new(source.packing.unpack(bytes)?, runs)
    }

    /// The source for a device, and whether the code that runs is built from it. The driver prefers the newest
    /// compatible cubin, and otherwise compiles the newest compatible PTX.
    fn choose(&self, sm: Option<u32>) -> Option<(usize, bool)> {
        let newest = |wanted: &dyn Fn(&Source) -> bool| {
            let candidates = self.sources.iter().enumerate().filter(|(_, source)| wanted(source));
            candidates.max_by_key(|(_, source)| (source.arch, source.compilable)).map(|(index, _)| index)
        };
        let Some(sm) = sm else { return Some((newest(&|_| true)?, true)) };
        let compiles = |source: &Source| source.arch.is_none_or(|arch| source.compilable && arch.compiles_for(sm));
        let running = match self.cubins.iter().filter(|arch| arch.runs_on(sm)).max() {
            Some(&cubin) => newest(&|source| source.arch == Some(cubin)),
            None => newest(&compiles),
        };
        Some((running.or_else(|| newest(&compiles)).or_else(|| newest(&|_| true))?, running.is_some()))
    }
}
