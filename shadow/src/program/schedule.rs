//! Puts a program's operations in the order that runs fastest. No value changes.
//!
//! What only the patterns under one condition need goes into a section that is skipped with them. Within a section,
//! operations of one kind are brought together, which saves dispatches and lets the CPU overlap independent ones.

use std::collections::{BTreeMap, VecDeque};

use super::pattern::Pattern;
use super::run::{Batch, Form, Program, Section};
use super::{FIXED_SLOTS, Linear, Op, Operation};
use crate::hash::FastMap;

/// The condition of what every launch needs.
const ALWAYS: Linear = Linear::NONE;

pub(super) fn program(operations: &[Operation], patterns: &mut [Pattern]) -> Program {
    let (mut always, mut conditional) = (Vec::new(), BTreeMap::<_, Vec<_>>::new());
    for (slot, condition) in conditions(operations, patterns).into_iter().enumerate().skip(FIXED_SLOTS) {
        let Some(condition) = condition else { continue };
        let section = if condition == ALWAYS { &mut always } else { conditional.entry(condition).or_default() };
        section.push((slot, cheapest(operations[slot - FIXED_SLOTS])));
    }
    let mut places: Vec<_> = (0..FIXED_SLOTS as u32).collect();
    places.resize(FIXED_SLOTS + operations.len(), u32::MAX);
    let moved = |value: Linear, places: &[u32]| Linear { slot: places[value.slot as usize], ..value };
    let mut program = Program::default();
    for (condition, members) in [(ALWAYS, always)].into_iter().chain(conditional) {
        let mut batches: Vec<Batch> = Vec::new();
        for (slot, Operation(op, a, b)) in in_batches(&members) {
            let (form, start) = (Form::of(a, b), program.operands.len() as u32);
            match batches.last_mut() {
                Some(last) if (last.op, last.form) == (op, form) => last.end += 1,
                _ => batches.push(Batch { op, form, start, end: start + 1 }),
            }
            places[slot] = program.slots() as u32;
            program.operands.push([moved(a, &places), moved(b, &places)]);
        }
        program.sections.push(Section { condition: moved(condition, &places), batches });
    }
    for pattern in patterns {
        pattern.reached = moved(pattern.reached, &places);
        pattern.values().for_each(|value| *value = moved(*value, &places));
    }
    program
}

/// For each slot that is needed, the condition under which it is. An operand has its user's condition or `ALWAYS`.
fn conditions(operations: &[Operation], patterns: &mut [Pattern]) -> Vec<Option<Linear>> {
    let mut conditions = vec![None; FIXED_SLOTS + operations.len()];
    let need = |conditions: &mut [Option<Linear>], value: Linear, condition| {
        let known = &mut conditions[value.slot as usize];
        *known = Some(if known.is_none_or(|known| known == condition) { condition } else { ALWAYS });
    };
    for pattern in patterns {
        let reached = pattern.reached;
        need(&mut conditions, reached, ALWAYS);
        pattern.values().for_each(|value| need(&mut conditions, *value, reached));
    }
    for (index, &Operation(_, a, b)) in operations.iter().enumerate().rev() {
        if let Some(condition) = conditions[FIXED_SLOTS + index] {
            need(&mut conditions, a, condition);
            need(&mut conditions, b, condition);
        }
    }
    conditions
}

/// An operation with the same value that avoids a division, or has its constant second.
fn cheapest(Operation(op, a, b): Operation) -> Operation {
    let power = b.as_constant().filter(|&by| by > 0 && by.count_ones() == 1);
    match (op, power) {
        (Op::Div, Some(by)) => Operation(Op::Shift, a, Linear::constant(by.ilog2().into())),
        (Op::Rem, Some(_)) => Operation(Op::And, a, b.plus(-1)),
        (Op::Min | Op::Max | Op::Tighter, _) if a.as_constant().is_some() => Operation(op, b, a),
        _ => Operation(op, a, b),
    }
}

/// Reorders operations, given by rising slot, so that each still follows its operands. The first one that is left
/// takes along all of its kind whose operands are there.
fn in_batches(members: &[(usize, Operation)]) -> Vec<(usize, Operation)> {
    let kinds: Vec<_> = members.iter().map(|&(_, Operation(op, a, b))| (op, Form::of(a, b))).collect();
    let (mut users, mut missing) = (vec![Vec::new(); members.len()], vec![0_u8; members.len()]);
    let mut ready = FastMap::<_, VecDeque<_>>::default();
    for (index, &(_, Operation(_, a, b))) in members.iter().enumerate() {
        for operand in [a, b] {
            if let Ok(source) = members.binary_search_by_key(&(operand.slot as usize), |member| member.0) {
                users[source].push(index);
                missing[index] += 1;
            }
        }
        if missing[index] == 0 {
            ready.entry(kinds[index]).or_default().push_back(index);
        }
    }
    let (mut order, mut is_taken) = (Vec::with_capacity(members.len()), vec![false; members.len()]);
    for (first, kind) in kinds.iter().enumerate() {
        if is_taken[first] {
            continue;
        }
        while let Some(index) = ready.get_mut(kind).and_then(VecDeque::pop_front) {
            order.push(members[index]);
            is_taken[index] = true;
            for &user in &users[index] {
                missing[user] -= 1;
                if missing[user] == 0 {
                    ready.entry(kinds[user]).or_default().push_back(user);
                }
            }
        }
    }
    order
}
