//! What the GPU is, and what its link carries.

use std::time::Instant;

use gpunap_driver::{Current, Device, DeviceBuffer, Pinned, Stream};
use memmap2::MmapMut;
use serde::{Deserialize, Serialize};

use crate::stats::Spread;
use crate::{Doing, MIB, Result, pages};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpu {
    pub name: String,
    pub cuda_version: i32,
    pub simulated: bool,
    pub total_bytes: u64,
    pub free_bytes: u64,
    /// Pinned DMA from the GPU. A simulated link has no rate.
    pub to_host_gb_per_s: Option<f64>,
    pub to_gpu_gb_per_s: Option<f64>,
    /// The sum of both directions, with as much going each way at once.
    pub both_ways_gb_per_s: Option<f64>,
}

pub fn describe(device: Device, current: &Current) -> Result<Gpu> {
    let facts = || {
        Ok::<_, gpunap_driver::Error>(Gpu {
            name: device.name()?,
            cuda_version: gpunap_driver::version()?,
            simulated: gpunap_driver::is_simulated(),
            total_bytes: device.total_memory()?,
            free_bytes: current.free_memory()?,
            ..Gpu::default()
        })
    };
    let mut gpu = facts().doing("describing the GPU")?;
    if !gpu.simulated {
        let host = pages::huge((1024 * MIB) as usize).doing("allocating host memory")?;
        [gpu.to_host_gb_per_s, gpu.to_gpu_gb_per_s, gpu.both_ways_gb_per_s] = link(host).doing("measuring the link")?;
    }
    Ok(gpu)
}

/// The median rates of copies of 64 MiB to pinned huge pages, from them, and both at once.
fn link(mut host: MmapMut) -> gpunap_driver::Result<[Option<f64>; 3]> {
    const PIECE: u64 = 64 * MIB;
    const PASSES: u64 = 4;
    host.fill(1);
    let (start, len) = (host.as_mut_ptr(), host.len() as u64);
    // SAFETY: `host` outlives it.
    let _pinned = unsafe { Pinned::new(start, len as usize) }?;
    let buffer = DeviceBuffer::new(len)?;
    let [out, back] = [Stream::new()?, Stream::new()?];
    let half = len / 2;
    let rate = |ways: &[bool]| {
        let began = Instant::now();
        for offset in (0..PASSES * half).step_by(PIECE as usize).map(|offset| offset % half) {
            for &to_host in ways {
                let offset = offset + half * u64::from(to_host);
                // SAFETY: each direction has its half of `host`, which nothing else uses, and the streams are waited
                // for before it goes.
                unsafe {
                    let (host, device) = (start.add(offset as usize), buffer.address() + offset);
                    if to_host { out.download(host, device, PIECE) } else { back.upload(device, host, PIECE) }?;
                }
            }
        }
        out.synchronize().and(back.synchronize())?;
        Ok((PASSES * half * ways.len() as u64) as f64 / 1e9 / began.elapsed().as_secs_f64())
    };
    let median = |ways| {
        let rates = (0..5).map(|_| rate(ways)).collect::<gpunap_driver::Result<Vec<f64>>>()?;
        Ok(Spread::of(rates).map(|spread| spread.median))
    };
    Ok([median(&[true])?, median(&[false])?, median(&[true, false])?])
}
