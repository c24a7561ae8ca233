//! Finds the PTX in a module image.

use gpunap_ptxrun::Module as Program;

use crate::abi::In;
use crate::error::{INVALID_IMAGE, INVALID_PTX, NO_BINARY_FOR_GPU, Result, ensure};

const FATBIN: [u8; 4] = 0xba55_ed50_u32.to_le_bytes();
const FATBIN_WRAPPER: [u8; 4] = 0x4662_43b1_u32.to_le_bytes();

/// The bytes of an image whose length only its content tells.
pub fn read(image: &In<u8>) -> Result<Vec<u8>> {
    // No magic number holds a NUL, so this stops before the end of a short string.
    let starts_with = |magic: [u8; 4]| (0..4).all(|index| image.at(index) == Ok(magic[index]));
    if starts_with(FATBIN_WRAPPER) {
        read(&image.cast::<In<u8>>().at(1)?)
    } else if starts_with(FATBIN) {
        let len = image.cast::<usize>().at(1)?.saturating_add(image.cast::<u16>().at(3)?.into());
        Ok(image.bytes(len)?.to_vec())
    } else {
        Ok(image.text()?.to_vec())
    }
}

/// Parses the PTX of an image: the image itself, or the first uncompressed PTX entry of a fat binary.
pub fn parse(image: &[u8]) -> Result<Program> {
    ensure(!image.starts_with(b"\x7fELF"), NO_BINARY_FOR_GPU)?;
    let text = if image.starts_with(&FATBIN) { fatbin_ptx(image)? } else { image };
    let text = String::from_utf8_lossy(text.split(|&byte| byte == 0).next().unwrap_or_default());
    ensure(text.contains(".version"), INVALID_IMAGE)?;
    Program::parse(&text).map_err(|_| INVALID_PTX)
}

fn fatbin_ptx(image: &[u8]) -> Result<&[u8]> {
    const PTX: usize = 1;
    const COMPRESSED: usize = 0x2000 | 0x8000;
    let part = |at: usize, len: usize| image.get(at..).and_then(|rest| rest.get(..len)).ok_or(INVALID_IMAGE);
    let number = |at, len| part(at, len).map(|bytes| bytes.iter().rev().fold(0, |n, &byte| n << 8 | byte as usize));
    let mut at = number(6, 2)?;
    while at < image.len() {
        let (header, len) = (number(at + 4, 4)?, number(at + 8, 8)?);
        ensure(header >= 48, INVALID_IMAGE)?;
        let payload = part(at + header, len)?;
        if number(at, 2)? == PTX && number(at + 40, 8)? & COMPRESSED == 0 {
            return Ok(payload);
        }
        at += header + len;
    }
    Err(NO_BINARY_FOR_GPU)
}
