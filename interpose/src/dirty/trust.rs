//! Whether "every write that gpunap saw was proved" means that every write was.
//!
//! `cuGetExportTable` hands out the driver's private functions, and work that is started through those passes no
//! hook. The CUDA runtime needs some of these tables, and launches and copies through the public entry points. What
//! NVIDIA's closed libraries do with them is not documented.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use gpunap_protocol::dirty::Mode;

use super::{read, switches};
use crate::call::Call;

/// The tables that the CUDA runtime fetches for itself.
const RUNTIME_TABLES: [u128; 6] = [
    0x6bd5fb6c_5bf4_e74a_8987_d93912fd9df9,
    0xa094798c_2e74_2e74_93f2_0800200c0a66,
    0x42d85a81_23f6_cb47_8298_f6e78a3aecdc,
    0xc693336e_1121_df11_a8c3_68f355d89593,
    0x263e8860_7cd2_6143_92f6_bbd5006dfa7e,
    0xd4082055_bde6_704b_8d34_ba123c66e1f2,
];
/// How the files of NVIDIA's libraries begin that may start work on the GPU.
const CLOSED_LIBRARIES: &str = "libcublas libcudnn libcufft libcufile libcupti libcurand libcusolver libcusparse \
    libcutensor libnccl libnpp libnvcuvid libnvidia-encode libnvinfer libnvjpeg libnvoptix libnvshmem";

static HAS_TABLE: AtomicBool = AtomicBool::new(false);
static LOST: OnceLock<String> = OnceLock::new();

/// Rules skipping out for the rest of the process's life.
pub fn lose(reason: impl Into<String>) {
    let _ = LOST.set(reason.into());
    switches::stand_down();
}

/// `cuGetExportTable(table, id)`. Asking counts, whatever the answer.
pub unsafe fn export_table(call: &Call) -> i32 {
    let (result, [_, id]) = (call.forward(), call.args());
    // SAFETY: an id is 16 bytes.
    if id != 0 && !RUNTIME_TABLES.contains(&u128::from_be_bytes(unsafe { read(id) })) {
        lose("it has fetched private tables of the driver, through which work can start unseen");
    }
    HAS_TABLE.store(true, Ordering::Release);
    switches::stand_down();
    result
}

/// Why the process might write unseen, if it might.
pub fn doubt(mode: Mode) -> Option<String> {
    if HAS_TABLE.load(Ordering::Acquire) && LOST.get().is_none() {
        if mode != Mode::Shadow {
            return Some("it uses the driver's private tables, as the CUDA runtime does".into());
        }
        let Ok(maps) = std::fs::read("/proc/thread-self/maps") else {
            return Some("its libraries cannot be listed".into());
        };
        let maps = String::from_utf8_lossy(&maps);
        let is_closed = |file: &&str| CLOSED_LIBRARIES.split(' ').any(|start| file.starts_with(start));
        if let Some(file) = maps.lines().filter_map(|line| Some(line.rsplit_once('/')?.1)).find(is_closed) {
            lose(format!("it has loaded {file}, which may start work through the driver's private tables"));
        }
    }
    LOST.get().cloned()
}
