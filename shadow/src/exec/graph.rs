//! A function's control-flow graph and loops.

use std::ops::Range;

use crate::ptx::Instruction;
use crate::{Error, limits};

pub(super) struct Block {
    pub instructions: Range<usize>,
    /// Where the last instruction branches to.
    pub targets: Vec<usize>,
    /// The block that follows if it does not branch.
    pub next: Option<usize>,
    /// The header of the innermost loop around the block. For a header, that is the next loop out.
    pub parent: Option<usize>,
    /// For a loop's header, all the loop's blocks in order, itself first.
    pub members: Vec<usize>,
}

pub(super) fn leaves(instruction: &Instruction) -> bool {
    matches!(instruction.opcode, "bra" | "brx" | "ret" | "exit" | "trap")
}

/// The reachable blocks, ordered so that only the back edges of loops lead to an earlier one.
pub(super) fn blocks(code: &[Instruction]) -> Result<Vec<Block>, Error> {
    let mut starts = vec![0];
    for (index, instruction) in code.iter().enumerate().filter(|(_, instruction)| leaves(instruction)) {
        starts.push(index + 1);
        starts.extend(&instruction.targets);
    }
    starts.sort_unstable();
    starts.dedup();
    let block_at = |index: usize| starts.partition_point(|&start| start < index);
    let unordered = starts.windows(2).enumerate().map(|(number, pair)| {
        let last = &code[pair[1] - 1];
        let targets = last.targets.iter().map(|&target| block_at(target)).collect();
        let next = (!leaves(last) || last.guard.is_some()).then_some(number + 1);
        Block { instructions: pair[0]..pair[1], targets, next, parent: None, members: Vec::new() }
    });
    let mut blocks = in_order(unordered.collect());
    find_loops(&mut blocks)?;
    Ok(blocks)
}

/// Sorts the blocks in reverse postorder.
fn in_order(blocks: Vec<Block>) -> Vec<Block> {
    let (mut seen, mut finished, mut stack) = (vec![false; blocks.len()], Vec::new(), vec![(0, 0)]);
    seen[0] = true;
    while let Some((number, visited)) = stack.pop() {
        let block = &blocks[number];
        let Some(&successor) = block.targets.iter().chain(&block.next).nth(visited) else {
            finished.push(number);
            continue;
        };
        stack.push((number, visited + 1));
        if !std::mem::replace(&mut seen[successor], true) {
            stack.push((successor, 0));
        }
    }
    let mut places = vec![usize::MAX; blocks.len()];
    finished.iter().rev().enumerate().for_each(|(place, &number)| places[number] = place);
    let mut placed: Vec<_> = places.iter().zip(blocks).filter(|(place, _)| **place != usize::MAX).collect();
    placed.sort_unstable_by_key(|(place, _)| **place);
    let mut blocks: Vec<_> = placed.into_iter().map(|(_, block)| block).collect();
    for block in &mut blocks {
        block.targets.iter_mut().chain(&mut block.next).for_each(|successor| *successor = places[*successor]);
    }
    blocks
}

fn find_loops(blocks: &mut [Block]) -> Result<(), Error> {
    let mut predecessors = vec![Vec::new(); blocks.len()];
    for (number, block) in blocks.iter().enumerate() {
        block.targets.iter().chain(&block.next).for_each(|&successor| predecessors[successor].push(number));
    }
    let mut depths = vec![0; blocks.len()];
    // Outer headers come first, so the innermost loop is the last to claim a block.
    for header in 0..blocks.len() {
        let mut pending: Vec<_> = predecessors[header].iter().copied().filter(|&from| from >= header).collect();
        if pending.is_empty() {
            continue;
        }
        let mut members = vec![header];
        while let Some(number) = pending.pop() {
            if number < header {
                return Err(Error::Unsupported("a loop has more than one entry".into()));
            }
            if number != header && blocks[number].parent.replace(header) != Some(header) {
                depths[number] += 1;
                Error::check_limit(depths[number], limits::LOOP_DEPTH, "nested loops")?;
                members.push(number);
                pending.extend(&predecessors[number]);
            }
        }
        members.sort_unstable();
        blocks[header].members = members;
    }
    Ok(())
}
