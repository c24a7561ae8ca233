//! Saves and loads on the simulated driver, through every tier.

#[path = "transfers/compressed.rs"]
mod compressed;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};

use gpunap_chunk::{BufferSpec, ChunkRef, ChunkSink, ChunkSource, Error, Extent, Method, SaveSpec, Transfer};
use gpunap_driver::{Access, Current, Device, Physical, Primary, Properties, Reservation, Stream, set_access, unmap};
use gpunap_engine::{CHUNK, DiskFile, GpuCopier, Heap, HostCopy, Pinner, Pool, Result, Tier, Window};

/// The chunks in a buffer.
const LEN: usize = 64;
const SIZE: u64 = LEN as u64 * CHUNK;

static COPIER: LazyLock<(GpuCopier, Primary)> = LazyLock::new(|| {
    // SAFETY: every test waits for this before it does anything else.
    unsafe { std::env::set_var("GPUNAP_SIM_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/engine-simulator")) };
    gpunap_driver::load(Some(&std::env::current_exe().unwrap().with_file_name("libcuda_sim.so"))).unwrap();
    gpunap_driver::init().unwrap();
    let device = Device::all().unwrap()[0];
    let primary = Primary::retain(device).unwrap();
    (GpuCopier::open(device, primary.context()).unwrap(), primary)
});

/// Two buffers on the GPU. A chunk's bytes are all the same.
struct Gpu {
    spec: SaveSpec,
    buffers: [Physical; 2],
    addresses: Reservation,
    _current: Current,
}

impl Gpu {
    /// The buffers hold garbage.
    fn new() -> Self {
        let (current, device) = (COPIER.0.context().enter().unwrap(), COPIER.0.device());
        let addresses = Reservation::new(2 * SIZE).unwrap();
        let buffers = [0, SIZE].map(|offset| {
            let physical = Physical::create(SIZE, &Properties::ordinary(device)).unwrap();
            physical.map(addresses.address() + offset, SIZE, 0).map(|()| physical).unwrap()
        });
        set_access(addresses.address(), 2 * SIZE, &[Access::full(device)]).unwrap();
        let specs = vec![BufferSpec::new(1, SIZE), BufferSpec::new(2, SIZE)];
        let spec = SaveSpec {
            gpu: String::new(),
            seed: [7; 8],
            generation: 0,
            method: Method::Scan,
            packed: true,
            buffers: specs,
        };
        Self { spec, buffers, addresses, _current: current }
    }

    fn with(contents: &[u8]) -> Self {
        let gpu = Self::new();
        gpu.write(contents);
        gpu
    }

    fn write(&self, contents: &[u8]) {
        self.upload(&expand(contents));
    }

    fn upload(&self, bytes: &[u8]) {
        let stream = Stream::new().unwrap();
        // SAFETY: the bytes outlive the copy.
        unsafe { stream.upload(self.addresses.address(), bytes.as_ptr(), bytes.len() as u64) }.unwrap();
        stream.synchronize().unwrap();
    }

    fn holds(&self, contents: &[u8]) -> bool {
        self.download() == expand(contents)
    }

    fn download(&self) -> Vec<u8> {
        let (mut bytes, stream) = (vec![0; 2 * SIZE as usize], Stream::new().unwrap());
        // SAFETY: the bytes outlive the copy.
        unsafe { stream.download(bytes.as_mut_ptr(), self.addresses.address(), 2 * SIZE) }.unwrap();
        stream.synchronize().unwrap();
        bytes
    }

    fn window(&self) -> Window<'_> {
        let map = |index: usize, address| Ok(self.buffers[index].map(address, SIZE, 0)?);
        Window::new(COPIER.0.device(), &self.spec.buffers, map).unwrap()
    }

    fn save(&mut self, copy: &mut HostCopy) -> Result<Transfer> {
        self.spec.generation += 1;
        let told = AtomicU64::new(0);
        let report =
            copy.save(&COPIER.0, &self.spec, &mut self.window(), &|bytes| _ = told.fetch_add(bytes, Relaxed))?;
        assert_eq!(told.into_inner(), report.tracked_bytes);
        Ok(report)
    }

    fn load(&self, copy: &mut HostCopy, check: bool) -> Result<Transfer> {
        copy.load(&COPIER.0, &mut self.window(), check, &|_| {})
    }

    fn predict(&mut self, method: Method, chunks: Range<u32>) {
        self.spec.method = method;
        self.spec.buffers.iter_mut().for_each(|buffer| buffer.prediction = Some(vec![chunks.clone()]));
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        unmap(self.addresses.address(), 2 * SIZE).unwrap();
    }
}

fn expand(contents: &[u8]) -> Vec<u8> {
    contents.iter().map(|&byte| vec![byte; CHUNK as usize]).collect::<Vec<_>>().concat()
}

/// Long runs and short ones, with nine chunks of zeros between.
fn contents() -> Vec<u8> {
    (1..=2 * LEN as u8).map(|n| if n > 80 && n % 5 == 0 { 0 } else { n }).collect()
}

fn pinned_pool() -> Pool {
    pinned_in(&Heap::shared(true).unwrap())
}

fn pinned_in(heap: &Arc<Heap>) -> Pool {
    let mut pool = Pool::shared(heap.clone(), None).unwrap();
    pool.go_direct(&Pinner::new(COPIER.0.context(), Arc::new(()))).map(|()| pool).unwrap()
}

fn chunks(report: &Transfer) -> [u64; 3] {
    [report.moved_bytes, report.unchanged_bytes, report.zero_bytes].map(|bytes| bytes / CHUNK)
}

#[test]
fn every_tier_gets_only_what_has_changed_and_gives_all_back() {
    let copies: [Box<HostCopy>; 3] = [
        Box::new(HostCopy::new(pinned_pool())),
        Box::new(HostCopy::new(Pool::private(None))),
        Box::new(HostCopy::new(DiskFile::new(tempfile::tempfile().unwrap()))),
    ];
    for mut copy in copies {
        let mut contents = contents();
        let mut gpu = Gpu::with(&contents);
        assert_eq!(chunks(&gpu.save(&mut copy).unwrap()), [119, 0, 9]);
        (contents[0], contents[3], contents[84]) = (200, 0, 201);
        gpu.write(&contents);
        assert_eq!(chunks(&gpu.save(&mut copy).unwrap()), [2, 117, 9]);
        let fresh = Gpu::new();
        assert_eq!(fresh.load(&mut copy, true).unwrap().checked_bytes, 2 * SIZE);
        assert!(fresh.holds(&contents));
    }
}

#[test]
fn a_shared_pool_outlasts_its_maker() {
    let (mut gpu, mut copy) = (Gpu::with(&contents()), HostCopy::new(pinned_pool()));
    assert_eq!(gpu.save(&mut copy).unwrap().host_bytes, 2 << 20, "such chunks compress into the shortest slab");
    let descriptors = copy.files().unwrap().unwrap();
    drop(copy);
    let (adopted, fresh) = (HostCopy::adopt(&descriptors, gpu.spec.seed).unwrap(), Gpu::new());
    gpunap_engine::load(&COPIER.0, adopted.index(), &adopted.tier, &mut fresh.window(), &|_| {}).unwrap();
    assert!(fresh.holds(&contents()));
}

#[test]
fn a_copy_goes_from_tier_to_tier_and_a_failure_leaves_it_whole() {
    let disk = || {
        let file = tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let _ = rustix::fs::fcntl_setfl(&file, rustix::fs::OFlags::DIRECT);
        DiskFile::new(file)
    };
    let mut gpu = Gpu::with(&contents());
    let first: &mut HostCopy = &mut HostCopy::new(pinned_pool());
    gpu.save(first).unwrap();
    assert_eq!(first.copy_to(Broken::default(), &|_| {}).err().unwrap().to_string(), "cannot write");
    let (second, report) = first.copy_to(disk(), &|_| {}).unwrap();
    assert_eq!((chunks(&report), report.host_bytes), ([119, 0, 9], 0));
    let (mut third, fresh) = (HostCopy::copy_to(&second, disk(), &|_| {}).unwrap().0, Gpu::new());
    fresh.load(&mut third, true).unwrap();
    assert!(fresh.holds(&contents()));
    assert_eq!(gpu.save(&mut third).unwrap().moved_bytes, 0);
}

#[test]
fn chunks_that_were_not_scanned_get_their_fingerprints_on_the_way_to_another_tier() {
    let (mut gpu, mut scanned, mut copied) =
        (Gpu::with(&[3; 2 * LEN]), HostCopy::new(pinned_pool()), HostCopy::new(pinned_pool()));
    gpu.save(&mut scanned).unwrap();
    gpu.spec.method = Method::CopyAll;
    gpu.save(&mut copied).unwrap();
    let moved = HostCopy::copy_to(&copied, Pool::private(None), &|_| {}).unwrap().0;
    let first = |index: &gpunap_chunk::ChunkIndex| index.buffers[&2][5].fingerprint;
    assert!(first(moved.index()) == first(scanned.index()) && first(copied.index()) != first(scanned.index()));
}

#[test]
fn a_prediction_counts_only_against_the_save_before() {
    let (mut gpu, mut copy) = (Gpu::with(&contents()), HostCopy::new(Pool::private(None)));
    gpu.predict(Method::ScanPredicted, 2..5);
    assert_eq!(gpu.save(&mut copy).unwrap().scanned_bytes, 2 * SIZE);
    assert_eq!(gpu.save(&mut copy).unwrap().scanned_bytes, 6 * CHUNK);
    gpu.spec.generation += 1;
    assert_eq!(gpu.save(&mut copy).unwrap().scanned_bytes, 2 * SIZE);
}

#[test]
fn chunks_that_were_copied_unscanned_are_fingerprinted_at_the_load() {
    let (mut gpu, mut copy) = (Gpu::with(&contents()), HostCopy::new(pinned_pool()));
    gpu.save(&mut copy).unwrap();
    gpu.predict(Method::CopyPredicted, 0..4);
    let report = gpu.save(&mut copy).unwrap();
    assert_eq!((report.scanned_bytes, report.moved_bytes), (0, 8 * CHUNK));
    assert_eq!(gpu.load(&mut copy, false).unwrap().scanned_bytes, 8 * CHUNK);
    gpu.spec.method = Method::Scan;
    assert_eq!(gpu.save(&mut copy).unwrap().moved_bytes, 0);
}

#[test]
fn another_buffer_or_key_inherits_nothing() {
    let (mut gpu, mut copy) = (Gpu::with(&[1; 2 * LEN]), HostCopy::new(Pool::private(None)));
    gpu.save(&mut copy).unwrap();
    gpu.spec.buffers[1].id = 3;
    assert_eq!(gpu.save(&mut copy).unwrap().moved_bytes, SIZE);
    assert!(Gpu::new().load(&mut copy, false).unwrap_err().to_string().contains("lacks buffer 2"));
    gpu.spec.seed = [8; 8];
    let report = gpu.save(&mut copy).unwrap();
    assert_eq!((report.moved_bytes, report.host_bytes), (2 * SIZE, 2 << 20));
}

#[test]
fn a_check_names_a_damaged_chunk() {
    let (mut gpu, mut copy) = (Gpu::with(&contents()), HostCopy::new(Pool::private(None)));
    gpu.save(&mut copy).unwrap();
    let at = copy.index().buffers[&2][1].at.unwrap();
    // SAFETY: no transfer is under way.
    unsafe { copy.tier.write(&[at], &expand(&[255])) }.unwrap();
    let message = gpu.load(&mut copy, true).unwrap_err().to_string();
    assert_eq!(message, "64.0 KiB differ from what was saved, first in buffer 2 at offset 65536");
}

/// A tier of the test's own, which counts its extents and cannot be written.
#[derive(Default)]
struct Broken(AtomicU64);

impl ChunkSource for Broken {
    fn read(&self, _: &[Extent], _: &mut [u8]) -> Result<(), Error> {
        Err(Error::Failed("cannot read".into()))
    }
}

impl ChunkSink for Broken {
    fn reserve(&self, lens: &[u32]) -> Result<Vec<Extent>, Error> {
        Ok(lens.iter().map(|_| Extent::raw(0, self.0.fetch_add(1, Relaxed) as u32)).collect())
    }

    unsafe fn write(&self, _: &[Extent], _: &[u8]) -> Result<(), Error> {
        Err(Error::Failed("cannot write".into()))
    }
}

impl Tier for Broken {
    fn host_bytes(&self) -> u64 {
        self.0.load(Relaxed) * CHUNK
    }

    fn release(&self, chunks: &[ChunkRef]) {
        self.0.fetch_sub(chunks.iter().filter(|chunk| chunk.at.is_some()).count() as u64, Relaxed);
    }

    fn shrink(&mut self) {}
}

#[test]
fn a_failed_save_leaves_an_empty_copy() {
    let (mut gpu, mut copy) = (Gpu::with(&contents()), HostCopy::new(Broken::default()));
    assert_eq!(gpu.save(&mut copy).unwrap_err().to_string(), "cannot write");
    assert!(!copy.holds(&gpu.spec.seed, 1) && copy.index().buffers.is_empty());
    assert_eq!(copy.tier.host_bytes(), 119 * CHUNK, "whoever has its files may still read them");
    copy.clear();
    assert_eq!(copy.tier.host_bytes(), 0);
}
