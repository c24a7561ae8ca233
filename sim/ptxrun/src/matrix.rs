//! Tensor-core instructions. One register across a warp holds an 8 by 8 tile of 16-bit values, row by row, two to a lane.

use crate::ir::{Collective, Inst, Operand, Round, Type};
use crate::thread::{Launch, Thread};
use crate::{Error, float};

type Tile = [[u16; 8]; 8];

fn transposed(tile: Tile, wanted: bool) -> Tile {
    if wanted { std::array::from_fn(|row| std::array::from_fn(|column| tile[column][row])) } else { tile }
}

fn gather(launch: &Launch, lanes: &[Thread], register: Operand) -> Tile {
    std::array::from_fn(|row| {
        std::array::from_fn(|column| (lanes[row * 4 + column / 2].get(launch, register) >> (column % 2 * 16)) as u16)
    })
}

/// Runs `inst`, which all 32 lanes have reached.
pub fn execute(launch: &mut Launch, lanes: &mut [Thread], inst: &Inst, collective: Collective) -> Result<(), Error> {
    match collective {
        Collective::LoadMatrix { space, transpose } => {
            let mut tiles = vec![Tile::default(); inst.dst.len()];
            for (row, thread) in tiles.iter_mut().flatten().zip(lanes.iter()) {
                let mut bytes = [0; 16];
                thread.read(launch, inst, thread.address(launch, space, &inst.src), &mut bytes)?;
                *row = std::array::from_fn(|column| u16::from_le_bytes([bytes[2 * column], bytes[2 * column + 1]]));
            }
            for (index, tile) in tiles.into_iter().enumerate() {
                for (pair, thread) in transposed(tile, transpose).as_flattened().chunks(2).zip(lanes.iter_mut()) {
                    thread.put(inst, index, u64::from(pair[0]) | u64::from(pair[1]) << 16);
                }
            }
        }
        Collective::StoreMatrix { space, transpose } => {
            let tiles = inst.src[2..].iter().map(|&register| transposed(gather(launch, lanes, register), transpose));
            let rows: Vec<_> = tiles.flatten().collect();
            for (row, thread) in rows.into_iter().zip(lanes) {
                let address = thread.address(launch, space, &inst.src);
                thread.write(launch, inst, address, row.map(u16::to_le_bytes).as_flattened())?;
            }
        }
        Collective::Multiply(factor) => multiply(launch, lanes, inst, factor),
        _ => {}
    }
    Ok(())
}

/// A is 16 by 16 in four tiles, top before bottom and then left before right. B's two tiles hold a column in each row.
fn multiply(launch: &Launch, lanes: &mut [Thread], inst: &Inst, factor: Type) {
    let tiles: [_; 6] = std::array::from_fn(|index| {
        gather(launch, lanes, inst.src[index]).map(|row| row.map(|raw| float::decode(factor, raw.into())))
    });
    for (lane, thread) in lanes.iter_mut().enumerate() {
        let sums: [f64; 4] = std::array::from_fn(|index| {
            let (row, column) = (lane / 4, lane % 4 * 2 + index % 2);
            let products = (0..16).map(|k| tiles[k / 8 * 2 + index / 2][row][k % 8] * tiles[4 + k / 8][column][k % 8]);
            products.sum::<f64>() + float::decode(Type::F32, thread.get(launch, inst.src[6 + index]))
        });
        for (index, sum) in sums.into_iter().enumerate() {
            thread.put(inst, index, float::encode(Type::F32, sum, Round::Nearest));
        }
    }
}
