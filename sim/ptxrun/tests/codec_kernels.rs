//! The codec's PTX must give the bytes that its CPU twin gives: interpreted, and on a GPU.

use std::ffi::CString;
use std::ops::Range;

use gpunap_chunk::codec::samples::{self, Sample, pattern};
use gpunap_chunk::codec::{self, Format};
use gpunap_driver::{Device, DeviceBuffer, Primary, Stream};
use gpunap_kernels::{CHUNK, CODEC_THREADS, COMPRESS_PTX, PTX};
use gpunap_ptxrun::{Fault, Memory, Module, Region};

/// What lies where nothing should be written.
const UNTOUCHED: u8 = 0xA5;
/// Each task has an input and an output, each with a margin, and then its entry in the list.
const SPACING: usize = CHUNK + 256;
const ENTRY: usize = 24;

/// One task: its input, its `len`, and what it must come to.
struct Case {
    name: String,
    input: Vec<u8>,
    len: usize,
    result: usize,
    output: Vec<u8>,
}

impl Case {
    fn compress(name: &str, chunk: &Sample, len: usize) -> Self {
        let stored = codec::compress(chunk);
        let (result, output) = (stored.as_ref().map_or(CHUNK, Vec::len), stored.filter(|stored| stored.len() == len));
        Self { name: name.into(), input: chunk.to_vec(), len, result, output: output.unwrap_or_default() }
    }

    fn decompress(name: &str, stored: Vec<u8>) -> Self {
        let mut chunk = Box::new([0; CHUNK]);
        let (result, output) = match codec::decompress(&stored, &mut chunk) {
            Ok(()) => (stored.len(), chunk.to_vec()),
            Err(_) => (0, Vec::new()),
        };
        Self { name: name.into(), len: stored.len(), input: stored, result, output }
    }
}

/// Where the kernels run, with so many blocks.
#[derive(Clone, Copy)]
enum Machine {
    Interpreter(u32),
    /// The interpreter on a compiler's mistake: the first instruction like this in `gpunap_compress` becomes that.
    Faulty(&'static str, &'static str),
    Gpu(u32),
}

/// Memory in which a kernel can touch only what its tasks name.
struct Fenced {
    region: Region,
    readable: Vec<Range<usize>>,
    writable: Vec<Range<usize>>,
}

fn check(ranges: &[Range<usize>], offset: u64, len: usize) -> Result<(), Fault> {
    let offset = offset as usize;
    ranges.iter().any(|range| range.contains(&offset) && offset + len <= range.end).then_some(()).ok_or(Fault)
}

impl Memory for Fenced {
    fn read(&mut self, address: u64, bytes: &mut [u8]) -> Result<(), Fault> {
        check(&self.readable, address.wrapping_sub(self.region.base), bytes.len())?;
        self.region.read(address, bytes)
    }

    fn write(&mut self, address: u64, bytes: &[u8]) -> Result<(), Fault> {
        check(&self.writable, address.wrapping_sub(self.region.base), bytes.len())?;
        self.region.write(address, bytes)
    }
}

impl Machine {
    fn run(self, kernel: &str, cases: &[Case]) {
        let ptx = if kernel == "gpunap_compress" { COMPRESS_PTX } else { PTX };
        let list = 2 * SPACING * cases.len();
        let lay_out = |base: u64| {
            let mut bytes = vec![UNTOUCHED; list];
            for (case, input) in cases.iter().zip((0..).step_by(2 * SPACING)) {
                bytes[input..][..case.input.len()].copy_from_slice(&case.input);
                let entry = [base + input as u64, base + (input + SPACING) as u64, case.len as u64 | 1 << 32];
                bytes.extend(entry.map(u64::to_le_bytes).as_flattened());
            }
            (Region { base, bytes }, [base + list as u64, cases.len() as u64])
        };
        let after = match self {
            Self::Interpreter(_) | Self::Faulty(..) => {
                let blocks = if let Self::Interpreter(blocks) = self { blocks } else { 1 };
                let ptx = match self {
                    Self::Faulty(right, wrong) => ptx.replacen(right, wrong, 1),
                    _ => ptx.to_owned(),
                };
                let (region, args) = lay_out(0x7f00_0000_0000);
                let (mut readable, mut writable) = (Vec::new(), Vec::new());
                for (index, case) in cases.iter().enumerate() {
                    let (input, output, entry) = (2 * index * SPACING, (2 * index + 1) * SPACING, list + index * ENTRY);
                    readable.extend([input..input + case.input.len(), entry..entry + ENTRY]);
                    writable.extend([output..output + case.output.len(), entry..entry + ENTRY]);
                }
                let (mut memory, params) = (Fenced { region, readable, writable }, args.map(u64::to_le_bytes));
                let kernel = Module::parse(&ptx).unwrap().kernel(kernel).unwrap();
                kernel
                    .launch_strictly(blocks, CODEC_THREADS, params.as_flattened(), &mut memory, blocks.into())
                    .unwrap();
                memory.region.bytes
            }
            Self::Gpu(blocks) => {
                gpunap_driver::load(None).expect("this test needs the CUDA driver");
                gpunap_driver::init().unwrap();
                let primary = Primary::retain(Device(0)).unwrap();
                let (_current, module) =
                    (primary.context().enter().unwrap(), gpunap_driver::Module::load(ptx).unwrap());
                let buffer = DeviceBuffer::new((list + ENTRY * cases.len()) as u64).unwrap();
                let ((mut region, args), stream) = (lay_out(buffer.address()), Stream::new().unwrap());
                buffer.write(0, &region.bytes).unwrap();
                let kernel = module.function(&CString::new(kernel).unwrap()).unwrap();
                // SAFETY: these are the kernel's parameters, and it reaches only device memory.
                unsafe { stream.launch(kernel, blocks, CODEC_THREADS, args) }.unwrap();
                stream.synchronize().and_then(|()| buffer.read(0, &mut region.bytes)).unwrap();
                region.bytes
            }
        };
        for (index, Case { name, len, result, output, .. }) in cases.iter().enumerate() {
            let lens = [*len, *result].map(|it| (it as u32).to_le_bytes());
            assert_eq!(&after[list + index * ENTRY + 16..][..8], lens.as_flattened(), "{kernel}: {name}");
            let (written, rest) = after[(2 * index + 1) * SPACING..][..SPACING].split_at(output.len());
            let difference = written.iter().zip(output).position(|(got, wanted)| got != wanted);
            assert!(difference.is_none() || matches!(self, Self::Faulty(..)), "{kernel}: {name}, at {difference:?}");
            assert!(rest.iter().all(|&byte| byte == UNTOUCHED), "{kernel} writes too much: {name}");
        }
    }

    /// Compresses the chunks, and decompresses those that can be compressed.
    fn round_trip(self, chunks: &[(String, Sample)]) {
        let room = |chunk| codec::compress(chunk).map_or(CHUNK, |stored| stored.len());
        let cases: Vec<_> = chunks.iter().map(|(name, chunk)| Case::compress(name, chunk, room(chunk))).collect();
        self.run("gpunap_compress", &cases);
        let stored = cases.into_iter().filter(|case| case.result < CHUNK);
        let cases: Vec<_> = stored.map(|case| Case::decompress(&case.name, case.output)).collect();
        assert!(cases.iter().all(|case| case.output.len() == CHUNK));
        self.run("gpunap_decompress", &cases);
    }

    fn edges(self) {
        self.round_trip(&samples::edges().into_iter().map(|(name, chunk, _)| (name, chunk)).collect::<Vec<_>>());
    }

    fn mixtures(self, seeds: Range<u64>) {
        self.round_trip(&seeds.map(|seed| (format!("mixture {seed}"), samples::mixture(seed))).collect::<Vec<_>>());
    }

    fn wrong_lengths(self) {
        let chunk = samples::weights(Format::Bf16, 1);
        let len = codec::compress(&chunk).unwrap().len();
        self.run(
            "gpunap_compress",
            &[0, len - 256, len + 256].map(|len| Case::compress("another length", &chunk, len)),
        );
    }

    /// Each byte of the header, so many others, and lengths that do not fit.
    fn damage(self, others: u64) {
        let whole = codec::compress(&samples::weights(Format::Bf16, 2)).unwrap();
        let anywhere = (0..others).map(|seed| pattern(seed, 0) as usize % whole.len());
        let mut cases = Vec::new();
        for at in (7..22).chain(anywhere) {
            let mut stored = whole.clone();
            stored[at] ^= 1 << (pattern(1, at as u64) % 8);
            cases.push(Case::decompress(&format!("byte {at} is damaged"), stored));
        }
        for len in [0, 16, 256, whole.len() - 256, whole.len() + 256, CHUNK] {
            cases.push(Case::decompress("a wrong length", whole.iter().copied().cycle().take(len).collect()));
        }
        // Every exponent claims to be in a list that is empty, or as long as can be, or longer.
        for (escapes, len) in [(0u16, 256), (16364, 16384), (16365, 16640), (61420, 61440)] {
            let mut stored = [&[0; 12][..], &[0xFF; 4], &[0, 255], &escapes.to_le_bytes()].concat();
            stored.resize(len, 0xFF);
            cases.push(Case::decompress("too many escapes", stored));
        }
        assert!(cases.iter().filter(|case| case.result == 0).count() * 10 > cases.len() * 8);
        cases.push(Case::decompress("a whole chunk after the damaged ones", whole));
        self.run("gpunap_decompress", &cases);
    }
}

#[test]
fn nans_denormals_and_chunks_made_to_overflow() {
    Machine::Interpreter(2).edges();
}

#[test]
fn mixtures_in_several_orders() {
    [1, 3, 8]
        .into_iter()
        .for_each(|blocks| Machine::Interpreter(blocks).mixtures(4 * u64::from(blocks)..4 * u64::from(blocks) + 4));
}

#[test]
fn a_block_does_more_tasks_than_it_holds_at_a_time() {
    let whole = codec::compress(&samples::weights(Format::Bf16, 3)).unwrap();
    let input = |number| if [0, 84, 85, 99].contains(&number) { whole.clone() } else { Vec::new() };
    let cases: Vec<_> = (0..100).map(|number| Case::decompress(&format!("task {number}"), input(number))).collect();
    Machine::Interpreter(1).run("gpunap_decompress", &cases);
}

#[test]
fn nothing_is_written_unless_the_length_is_right() {
    Machine::Interpreter(1).wrong_lengths();
}

#[test]
fn a_chunk_that_a_faulty_coder_spoils_does_not_count_as_written() {
    let chunk = samples::weights(Format::Bf16, 1);
    let case = [Case { result: CHUNK, ..Case::compress("spoilt", &chunk, codec::compress(&chunk).unwrap().len()) }];
    // An exponent is not put into the list, or not taken from it, or a plane is wrong.
    for (right, wrong) in [("st.shared.u8", "//"), ("ld.shared.u8", "//"), ("1431655765", "1431655764")] {
        Machine::Faulty(right, wrong).run("gpunap_compress", &case);
    }
}

#[test]
fn damage_is_refused_within_bounds() {
    Machine::Interpreter(3).damage(6);
}

#[test]
#[ignore = "needs a GPU"]
fn on_a_gpu() {
    for machine in [1, 5, 300].map(Machine::Gpu) {
        machine.edges();
        machine.mixtures(0..2000);
        machine.wrong_lengths();
        machine.damage(500);
    }
}
