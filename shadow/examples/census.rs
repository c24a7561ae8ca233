//! Analyses every kernel in the shared libraries and `.ptx` files under some folders, and prints the share in each
//! tier and the time that filling a template takes.
//!
//!     cargo run --release -p gpunap-shadow --example census -- [--sm 90] [--list] FOLDER...
//!
//! With `--sm`, it takes the PTX that such a device would use; without, each module's newest. `--list` prints a line
//! for each kernel.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use gpunap_shadow::{Error, ImageLen, Module, Template, Tier, elf_section, image_len};

const USAGE: &str = "usage: census [--sm VERSION] [--list] FOLDER...";
const GRID: [u32; 3] = [64, 1, 1];
const BLOCK: [u32; 3] = [128, 1, 1];
const FILLS: u32 = 100;

#[derive(Default)]
struct Census {
    sm: Option<u32>,
    list: bool,
    modules: BTreeMap<String, usize>,
    ptx_bytes: usize,
    kernels: BTreeMap<(Tier, String), usize>,
    analysis_ms: Vec<f64>,
    /// Of the templates that can be proved, whatever the sample launch gives.
    fill_us: Vec<f64>,
    proved_launches: usize,
}

impl Census {
    fn walk(&mut self, path: &Path) -> Result<(), Box<dyn std::error::Error>> {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if path.is_dir() {
            let mut entries = path.read_dir()?.map(|entry| Ok(entry?.path())).collect::<std::io::Result<Vec<_>>>()?;
            entries.sort();
            entries.iter().filter(|entry| !entry.is_symlink()).try_for_each(|entry| self.walk(entry))?;
        } else if name.ends_with(".so") || name.contains(".so.") || !path.exists() {
            let file = std::fs::read(path)?;
            let mut rest = elf_section(&file, ".nv_fatbin").ok().flatten().unwrap_or_default();
            // The linker lays the fatbins end to end, padded with zeros.
            while let Some(start) = rest.iter().position(|&byte| byte != 0) {
                rest = &rest[start..];
                let len = if let ImageLen::Known(len) = image_len(rest) { len.min(rest.len()) } else { rest.len() };
                self.count(&rest[..len]);
                rest = &rest[len..];
            }
        } else if name.ends_with(".ptx") {
            self.count(&std::fs::read(path)?);
        }
        Ok(())
    }

    fn count(&mut self, image: &[u8]) {
        let outcome = self.module(image).map_or_else(|error| error.to_string(), |()| "read".into());
        *self.modules.entry(outcome).or_default() += 1;
    }

    fn module(&mut self, image: &[u8]) -> Result<(), Error> {
        let ptx = Module::capture(image, self.sm)?.open(self.sm)?;
        self.ptx_bytes += ptx.text().len();
        for name in ptx.kernels() {
            let start = Instant::now();
            let template = ptx.template(name);
            self.analysis_ms.push(start.elapsed().as_secs_f64() * 1e3);
            let (tier, reason) = match &template {
                Ok(template) => (template.tier(), template.reason().to_owned()),
                Err(error) => (Tier::Unknown, error.to_string()),
            };
            let launch = template.ok().filter(|_| tier == Tier::Proved).map(|template| self.time_fill(&template));
            if self.list {
                println!("{tier}\t{name}\t{reason}\t{launch:.2?}");
            }
            *self.kernels.entry((tier, reason)).or_default() += 1;
        }
        Ok(())
    }

    /// Nothing says what the arguments mean, so each 4-byte word is 4096: a modest size as a 32-bit integer, and an
    /// aligned address or a huge size as a 64-bit one.
    fn time_fill(&mut self, template: &Template) -> (Tier, f64) {
        let params: Vec<u8> = 4096_u32.to_le_bytes().into_iter().cycle().take(template.param_bytes()).collect();
        let fill = || template.fill(GRID, BLOCK, black_box(&params), &mut |write| _ = black_box(write));
        let tier = fill();
        let start = Instant::now();
        (0..FILLS).for_each(|_| _ = black_box(fill()));
        let micros = start.elapsed().as_secs_f64() * 1e6 / f64::from(FILLS);
        self.proved_launches += usize::from(tier == Tier::Proved);
        self.fill_us.push(micros);
        (tier, micros)
    }

    fn print(mut self) {
        println!("modules: {}, with {} MiB of PTX", self.modules.values().sum::<usize>(), self.ptx_bytes >> 20);
        self.modules.iter().for_each(|(outcome, count)| println!("  {count:7}  {outcome}"));
        let total = self.analysis_ms.len();
        println!("kernels with PTX: {total}");
        for tier in [Tier::Proved, Tier::Guessed, Tier::Unknown] {
            let reasons = || self.kernels.iter().filter(|((own, _), _)| *own == tier);
            let count: usize = reasons().map(|(_, count)| count).sum();
            println!("{tier}: {count} ({:.1}%)", 100.0 * count as f64 / total.max(1) as f64);
            reasons().for_each(|((_, reason), count)| println!("  {count:7}  {reason}"));
        }
        println!("proved at the sample launch: {}", self.proved_launches);
        for (what, times) in [("analysis, ms", &mut self.analysis_ms), ("fill, µs", &mut self.fill_us)] {
            times.sort_by(f64::total_cmp);
            if let Some(most) = times.last() {
                let [median, p90, p99] = [50, 90, 99].map(|percent| times[times.len() * percent / 100]);
                println!("{what}: median {median:.2}, 90% {p90:.2}, 99% {p99:.2}, most {most:.2}");
            }
        }
    }
}

fn run() -> Result<(), String> {
    let (mut census, mut folders) = (Census::default(), Vec::new());
    let mut args = std::env::args().skip(1);
    while let Some(arg) = args.next() {
        match arg.as_str() {
            "--sm" => census.sm = Some(args.next().and_then(|version| version.parse().ok()).ok_or(USAGE)?),
            "--list" => census.list = true,
            _ if arg.starts_with('-') => return Err(USAGE.into()),
            _ => folders.push(PathBuf::from(arg)),
        }
    }
    if folders.is_empty() {
        return Err(USAGE.into());
    }
    for folder in folders {
        census.walk(&folder).map_err(|error| format!("cannot read {}: {error}", folder.display()))?;
    }
    census.print();
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|message| eprintln!("{message}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
