//! Where chunks live. Calls take batches, and many threads make them at once.

use std::ops::Range;

use crate::{Error, Extent, PAGE, Result};

/// The address of an extent in pinned host memory, which the GPU can read and write by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct HostAddress(u64);

impl HostAddress {
    /// # Safety
    /// The extent at `start` must stay mapped and pinned for as long as its source is borrowed.
    pub unsafe fn new(start: *mut u8) -> Self {
        Self(start as u64)
    }

    /// The address.
    pub fn get(self) -> u64 {
        self.0
    }
}

/// A place that chunks are read from.
pub trait ChunkSource: Sync {
    /// Fills `out` with the stored bytes of `at`, back to back. It is fastest if `out` is page-aligned.
    fn read(&self, at: &[Extent], out: &mut [u8]) -> Result<()>;

    /// The stored bytes where they lie, if that is in this process's memory.
    fn mapped(&self, _at: Extent) -> Option<&[u8]> {
        None
    }

    /// Whether [`Self::pinned`] knows every extent, so that no core has to copy.
    fn is_pinned(&self) -> bool {
        false
    }

    /// Where the GPU finds the stored bytes.
    fn pinned(&self, _at: Extent) -> Option<HostAddress> {
        None
    }
}

/// A place that chunks are written to.
pub trait ChunkSink<E = Error>: Sync {
    /// Sets aside an extent for each of these lengths, as neighbours where it can.
    fn reserve(&self, lens: &[u32]) -> Result<Vec<Extent>, E>;

    /// Stores the chunks of `at`, which lie back to back in `data`.
    ///
    /// # Safety
    /// Nobody else may read or write those extents until this returns.
    unsafe fn write(&self, at: &[Extent], data: &[u8]) -> Result<(), E>;

    /// The same for chunks that lie apart.
    ///
    /// # Safety
    /// As for [`Self::write`].
    unsafe fn write_gathered(&self, at: &[Extent], data: &[&[u8]]) -> Result<(), E> {
        // SAFETY: the caller vouches for the extents.
        at.chunks(1).zip(data).try_for_each(|(at, data)| unsafe { self.write(at, data) })
    }
}

/// Cuts extents into runs of neighbours. Each comes with the range of its bytes when all lie back to back.
pub fn runs(at: &[Extent]) -> impl Iterator<Item = (&[Extent], Range<usize>)> {
    at.chunk_by(Extent::precedes).scan(0, |done, run| {
        let start = *done;
        *done += (run[run.len() - 1].end() - run[0].offset) as usize;
        Some((run, start..*done))
    })
}

/// Copies one batch of chunks as they are stored. Only those of a source that is not mapped pass through `scratch`.
///
/// # Safety
/// Nobody else may read or write `to` until this returns.
pub unsafe fn copy<E: From<Error>>(
    (source, from): (&dyn ChunkSource, &[Extent]),
    (sink, to): (&dyn ChunkSink<E>, &[Extent]),
    scratch: &mut Vec<u8>,
) -> Result<(), E> {
    if let Some(mapped) = from.iter().map(|at| source.mapped(*at)).collect::<Option<Vec<_>>>() {
        // SAFETY: the caller vouches for the extents.
        return unsafe { sink.write_gathered(to, &mapped) };
    }
    // Page-aligned, for direct I/O.
    let len = from.iter().map(|at| at.len as usize).sum();
    scratch.resize(len + PAGE, 0);
    let start = scratch.as_ptr().addr().wrapping_neg() % PAGE;
    let scratch = &mut scratch[start..][..len];
    source.read(from, scratch)?;
    // SAFETY: as above.
    unsafe { sink.write(to, scratch) }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;

    fn extent(offset: u64, len: u32) -> Extent {
        Extent { offset, len, ..Extent::raw(0, 0) }
    }

    struct Text {
        is_mapped: bool,
    }

    impl Text {
        fn at(at: &Extent) -> &'static [u8] {
            &b"abcdefgh"[at.offset as usize..at.end() as usize]
        }
    }

    impl ChunkSource for Text {
        fn read(&self, at: &[Extent], out: &mut [u8]) -> Result<()> {
            out.copy_from_slice(&at.iter().map(Self::at).collect::<Vec<_>>().concat());
            Ok(())
        }

        fn mapped(&self, at: Extent) -> Option<&[u8]> {
            self.is_mapped.then(|| Self::at(&at))
        }
    }

    #[derive(Default)]
    struct Written(Mutex<Vec<(u64, Vec<u8>)>>);

    impl ChunkSink for Written {
        fn reserve(&self, lens: &[u32]) -> Result<Vec<Extent>> {
            Ok((0..).zip(lens).map(|(number, &len)| extent(10 * number, len)).collect())
        }

        unsafe fn write(&self, at: &[Extent], data: &[u8]) -> Result<()> {
            self.0.lock().unwrap().extend(runs(at).map(|(run, bytes)| (run[0].offset, data[bytes].to_vec())));
            Ok(())
        }
    }

    #[test]
    fn a_copy_needs_scratch_only_for_a_source_that_is_not_mapped() {
        for is_mapped in [false, true] {
            let (sink, mut scratch, from) = (Written::default(), Vec::new(), [extent(5, 3), extent(0, 1)]);
            // SAFETY: there is no other thread.
            unsafe { copy((&Text { is_mapped }, &from), (&sink, &sink.reserve(&[3, 1]).unwrap()), &mut scratch) }
                .unwrap();
            assert_eq!(sink.0.into_inner().unwrap(), [(0, b"fgh".to_vec()), (10, b"a".to_vec())]);
            assert_eq!(scratch.is_empty(), is_mapped);
        }
    }

    #[test]
    fn runs_know_their_bytes() {
        let at = [extent(4, 2), extent(6, 3), extent(0, 1)];
        assert!(runs(&at).eq([(&at[..2], 0..5), (&at[2..], 5..6)]));
    }
}
