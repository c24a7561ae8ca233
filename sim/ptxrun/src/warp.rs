//! Instructions that the lanes of a warp execute together.

use std::mem::discriminant;

use crate::ir::{Collective, Inst, Op};
use crate::thread::{Launch, State, Thread};
use crate::{Error, matrix};

fn waiting<'a>(thread: &Thread<'a>) -> Option<(&'a Inst, Collective)> {
    match thread.state {
        State::Waiting(inst @ &Inst { op: Op::Warp(collective), .. }) => Some((inst, collective)),
        _ => None,
    }
}

fn mask_of(lanes: &[Thread], wanted: impl Fn(&Thread) -> bool) -> u32 {
    lanes.iter().enumerate().filter(|(_, thread)| wanted(thread)).map(|(lane, _)| 1 << lane).sum()
}

fn lanes_in(mask: u32) -> impl Iterator<Item = usize> {
    (0..32).filter(move |lane| mask >> lane & 1 != 0)
}

/// Completes each operation that all the live lanes in its member mask have reached.
pub fn complete(launch: &mut Launch, lanes: &mut [Thread]) -> Result<(), Error> {
    for lane in 0..lanes.len() {
        let Some((inst, collective)) = waiting(&lanes[lane]) else { continue };
        let here = mask_of(lanes, |thread| waiting(thread).is_some_and(|(other, _)| std::ptr::eq(inst, other)));
        let members = match collective {
            Collective::ActiveMask => here,
            Collective::LoadMatrix { .. } | Collective::StoreMatrix { .. } | Collective::Multiply(_) => {
                if here == u32::MAX {
                    matrix::execute(launch, lanes, inst, collective)?;
                    lanes.iter_mut().for_each(|thread| thread.state = State::Ready);
                }
                continue;
            }
            _ => {
                let named = |thread: &Thread, inst: &Inst| thread.get(launch, inst.src[inst.src.len() - 1]) as u32;
                let mask = named(&lanes[lane], inst);
                let members = mask & mask_of(lanes, |thread| !matches!(thread.state, State::Finished));
                let arrived = mask_of(lanes, |thread| {
                    waiting(thread).is_some_and(|(other, kind)| {
                        discriminant(&kind) == discriminant(&collective) && named(thread, other) == mask
                    })
                });
                if members & !arrived != 0 {
                    continue;
                }
                members
            }
        };
        exchange(launch, lanes, members);
    }
    Ok(())
}

fn exchange(launch: &Launch, lanes: &mut [Thread], members: u32) {
    let mut sources = [[0; 4]; 32];
    for lane in lanes_in(members) {
        sources[lane] = waiting(&lanes[lane]).map_or([0; 4], |(inst, _)| lanes[lane].sources(launch, inst));
    }
    let those = |wanted: &dyn Fn(u64) -> bool| -> u32 {
        lanes_in(members).filter(|&lane| wanted(sources[lane][0])).map(|lane| 1 << lane).sum()
    };
    let ballot = those(&|value| value & 1 != 0);
    for lane in lanes_in(members) {
        let Some((inst, collective)) = waiting(&lanes[lane]) else { continue };
        let own = sources[lane][0];
        let result = match collective {
            Collective::ActiveMask => members.into(),
            Collective::Ballot => ballot.into(),
            Collective::VoteAll => (ballot == members).into(),
            Collective::VoteAny => (ballot != 0).into(),
            Collective::VoteUniform => (ballot == 0 || ballot == members).into(),
            Collective::MatchAny => those(&|value| inst.ty.extend(value ^ own) == 0).into(),
            Collective::Reduce(combine) => {
                let values = lanes_in(members).map(|lane| sources[lane][0]);
                values.reduce(|a, b| combine(inst, [a, b, 0, 0])).unwrap_or(own)
            }
            Collective::ShuffleUp
            | Collective::ShuffleDown
            | Collective::ShuffleButterfly
            | Collective::ShuffleIndex => {
                let partner = partner(collective, lane as i32, sources[lane]);
                lanes[lane].put(inst, 1, partner.is_some().into());
                sources[partner.unwrap_or(lane)][0]
            }
            _ => 0,
        };
        lanes[lane].put(inst, 0, result);
        lanes[lane].state = State::Ready;
    }
}

/// The lane that a shuffle reads from, unless that lies outside the reader's segment.
fn partner(mode: Collective, lane: i32, [_, b, c, _]: [u64; 4]) -> Option<usize> {
    let (b, clamp, segment) = (b as i32 & 31, c as i32 & 31, (c >> 8) as i32 & 31);
    let limit = lane & segment | clamp & !segment;
    let partner = match mode {
        Collective::ShuffleUp => return (lane - b >= limit).then(|| (lane - b) as usize),
        Collective::ShuffleDown => lane + b,
        Collective::ShuffleButterfly => lane ^ b,
        _ => lane & segment | b & !segment,
    };
    (partner <= limit).then_some(partner as usize)
}
