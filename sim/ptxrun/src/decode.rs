//! One statement to one instruction. Every modifier must be understood, or the instruction is unsupported.

use crate::ir::{Barrier, Collective, Compute, Inst, Kind, Modes, Op, Operand, Round, Space, Type};
use crate::lex::Cursor;
use crate::names::Names;
use crate::operand::relation;
use crate::{Error, float, int, operand};

/// Modifiers about ordering, caching and convergence, which do not matter when threads take turns.
const HINTS: &str = "volatile weak relaxed acquire release acq_rel sc cta gpu gl sys cluster nc ca cg cs lu cv wb wt \
                     uni sync aligned noftz approx full L1 L2";

/// The words after the opcode that are not yet accounted for.
struct Modifiers<'a>(Vec<&'a str>);

impl Modifiers<'_> {
    fn take<T>(&mut self, meaning: impl Fn(&str) -> Option<T>) -> Option<T> {
        let (index, found) = self.0.iter().enumerate().find_map(|(index, word)| Some((index, meaning(word)?)))?;
        self.0.remove(index);
        Some(found)
    }

    fn has(&mut self, wanted: &str) -> bool {
        self.take(|word| (word == wanted).then_some(())).is_some()
    }

    fn choose<T: Copy>(&mut self, choices: &[(&str, T)]) -> Option<T> {
        self.take(|word| choices.iter().find(|(name, _)| *name == word).map(|&(_, choice)| choice))
    }

    fn space(&mut self) -> Space {
        let space = self.take(|word| match word {
            "global" => Some(Space::Global),
            "shared" | "shared::cta" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "const" | "param" | "param::entry" | "param::func" => Some(Space::Generic),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    fn vector(&mut self) -> usize {
        self.choose(&[("v2", 2), ("v4", 4), ("v8", 8)]).unwrap_or(1)
    }

    fn modes(&mut self) -> Modes {
        let rounds = [("rn", Round::Nearest), ("rz", Round::Zero), ("rm", Round::Down), ("rp", Round::Up)];
        let whole = self.take(|word| rounds.iter().find(|(name, _)| word.strip_suffix('i') == Some(name)));
        Modes {
            round: whole.map(|&(_, round)| round).or_else(|| self.choose(&rounds)).unwrap_or_default(),
            integral: whole.is_some(),
            ftz: self.has("ftz"),
            sat: self.has("sat"),
            relu: self.has("relu"),
            keep_nan: self.has("NaN"),
        }
    }
}

pub fn instruction(mut at: Cursor, names: Names) -> Result<Inst, Error> {
    let line = at.line();
    let mut guard = None;
    if at.eat("@") {
        guard = Some(operand::term(&mut at, names, Type::U32).ok_or_else(|| at.error("unknown guard predicate"))?);
    }
    let mnemonic = at.take()?;
    let mut words = mnemonic.split('.');
    let opcode = words.next().unwrap_or_default();
    let is_hint = |word: &&str| HINTS.split(' ').any(|hint| word.split("::").next() == Some(hint));
    let mut modifiers = Modifiers(words.filter(|word| !is_hint(word)).collect());
    let ty = modifiers.take(Type::named).unwrap_or(Type::U32);
    let modes = modifiers.modes();
    let mut inst = Inst { op: Op::Nothing, guard, ty, modes, dst: Box::default(), src: Box::default(), line };
    let op = match opcode {
        "bra" | "brx" | "call" => jump(opcode, &mut modifiers, &mut inst, at, names),
        "membar" | "fence" | "nanosleep" | "prefetch" | "prefetchu" | "griddepcontrol" => return Ok(inst),
        _ => {
            let source = modifiers.take(Type::named);
            let groups = operand::groups(at, names, source.unwrap_or(ty));
            let cache_hint = mnemonic.contains("L2::cache_hint");
            groups.and_then(|mut groups| {
                groups.truncate(groups.len().saturating_sub(cache_hint.into()));
                operation(opcode, &mut modifiers, &mut inst, source, groups)
            })
        }
    };
    let writable = inst.dst.iter().all(|dst| matches!(dst, Operand::Register(_) | Operand::Sink));
    inst.op = match op {
        Some(op) if modifiers.0.is_empty() && (writable || opcode == "call") => op,
        _ => Op::Unsupported(format!("`{mnemonic}` with these operands").into()),
    };
    Ok(inst)
}

fn jump(opcode: &str, modifiers: &mut Modifiers, inst: &mut Inst, mut at: Cursor, names: Names) -> Option<Op> {
    if opcode == "bra" {
        return names.label(at.peek()).map(Op::Branch);
    }
    if opcode == "call" && at.peek() == "(" {
        inst.dst = operand::group(&mut at, names, inst.ty)?.into();
        at.eat(",");
    }
    let mut src = vec![operand::term(&mut at, names, inst.ty)?];
    at.eat(",");
    if opcode == "brx" && modifiers.has("idx") {
        let (mut table, mut targets) = (names.table(at.peek())?, Vec::new());
        while let Ok(label) = table.take() {
            targets.push(names.label(label)?);
            table.eat(",");
        }
        inst.src = src.into();
        return Some(Op::BranchTable(targets.into()));
    }
    if at.peek() == "(" {
        src.extend(operand::group(&mut at, names, inst.ty)?);
    }
    inst.src = src.into();
    let in_frame = inst.dst.iter().chain(&inst.src[1..]).all(|operand| matches!(operand, Operand::Argument { .. }));
    (opcode == "call" && in_frame).then_some(Op::Call)
}

/// Fills in the operands and checks their number, so that execution can index them.
fn operation(
    opcode: &str,
    modifiers: &mut Modifiers,
    inst: &mut Inst,
    source: Option<Type>,
    mut groups: Vec<Vec<Operand>>,
) -> Option<Op> {
    let has_result = match opcode {
        "st" | "red" | "cp" | "stmatrix" => false,
        "bar" | "barrier" => modifiers.has("red"),
        _ => !groups.is_empty(),
    };
    if has_result && !groups.is_empty() {
        inst.dst = groups.remove(0).into();
    }
    inst.src = groups.concat().into();
    let (ty, shape) = (inst.ty, (inst.dst.len(), inst.src.len()));
    let sized = ty.bytes() > 0;
    Some(match (opcode, shape) {
        ("ret", (0, 0)) => Op::Return,
        ("exit", (0, 0)) => Op::Exit,
        ("trap" | "brkpt", (0, 0)) => Op::Trap,
        ("mov", (1, 1)) => Op::Compute(|_, [a, ..]| a),
        ("mov", (1, 2 | 4)) if ty.bits >= 16 => Op::Pack,
        ("mov", (2 | 4, 1)) if ty.bits >= 16 => Op::Unpack,
        ("selp", (1, 3)) => Op::Compute(|_, [a, b, c, _]| if c & 1 != 0 { a } else { b }),
        ("cvt", (1, count)) if count == 1 + usize::from(ty.pair) => Op::Convert(source.filter(|from| !from.pair)?),
        ("cvta", (1, 1)) if modifiers.has("to") => Op::FromGeneric(modifiers.space()),
        ("cvta", (1, 1)) => Op::ToGeneric(modifiers.space()),
        ("isspacep", (1, 1)) => Op::IsSpace(Some(modifiers.space()).filter(|&space| space != Space::Generic)?),
        ("setp", (1 | 2, 2)) => Op::Compare(modifiers.take(relation)?, None),
        ("setp", (1 | 2, 3)) => Op::Compare(modifiers.take(relation)?, Some(modifiers.take(int::logic)?)),
        ("set", (1, 2)) if !ty.pair => {
            let yes = if ty.is_float() { float::encode(ty, 1.0, Round::Nearest) } else { u64::MAX };
            Op::Set(modifiers.take(relation)?, source.filter(|from| !from.pair)?, yes)
        }
        ("ld" | "ldu", (count, 2)) if sized && count == modifiers.vector() => Op::Load(modifiers.space()),
        ("st", (0, count)) if sized && count == 2 + modifiers.vector() => Op::Store(modifiers.space()),
        ("atom", (1, 4)) if sized && modifiers.has("cas") => {
            Op::Atomic(modifiers.space(), |i, [old, b, c, _]| if i.ty.extend(old ^ b) == 0 { c } else { old })
        }
        ("atom" | "red", (results, count)) if sized => {
            let lanes = modifiers.vector();
            let op = Op::Atomic(modifiers.space(), modifiers.take(|word| reduction(word, ty))?);
            (count == 2 + lanes && results == if opcode == "atom" { lanes } else { 0 }).then_some(op)?
        }
        ("cp", (0, count)) if modifiers.has("async") => {
            if ["commit_group", "wait_group", "wait_all"].iter().any(|word| modifiers.has(word)) {
                return Some(Op::Nothing);
            }
            let spaces = (modifiers.space(), modifiers.space());
            let sized = matches!(inst.src.get(4), Some(Operand::Constant(4 | 8 | 16)));
            (spaces == (Space::Shared, Space::Global) && sized && count <= 6).then_some(Op::CopyToShared)?
        }
        ("bar", (0, 1)) if modifiers.has("warp") => Op::Warp(Collective::Sync),
        ("bar" | "barrier", (0, 1 | 2)) => Op::Barrier(Barrier::Sync),
        ("bar" | "barrier", (1, 2 | 3)) => {
            Op::Barrier(modifiers.choose(&[("popc", Barrier::Count), ("and", Barrier::All), ("or", Barrier::Any)])?)
        }
        ("activemask" | "shfl" | "vote" | "match" | "redux" | "ldmatrix" | "stmatrix" | "mma", _) => {
            Op::Warp(collective(opcode, modifiers, inst, source)?)
        }
        (_, (1, count)) if source.is_none() => arithmetic(opcode, modifiers, inst, count)?,
        _ => return None,
    })
}

fn arithmetic(opcode: &str, modifiers: &mut Modifiers, inst: &Inst, count: usize) -> Option<Op> {
    let carry_out = modifiers.has("cc");
    let variant = std::mem::take(&mut modifiers.0).join(".");
    if inst.ty.is_float() {
        let exact = inst.ty.bits < 64 || inst.modes.round == Round::Nearest;
        return float::operation(opcode, &variant, count).filter(|_| exact && !carry_out).map(Op::Compute);
    }
    let carry_in = matches!(opcode, "addc" | "subc" | "madc");
    if carry_in || carry_out {
        let terms = int::carry_terms(opcode.trim_end_matches('c'), &variant, count)?;
        return Some(Op::Carry { terms, subtract: opcode.starts_with("sub"), carry_in, carry_out });
    }
    int::operation(opcode, &variant, count, inst.modes.sat).map(Op::Compute)
}

/// The operation of an atomic or of a reduction across a warp.
fn reduction(name: &str, ty: Type) -> Option<Compute> {
    match name {
        "exch" => Some(|_, [_, b, ..]| b),
        "inc" => Some(|_, [old, b, ..]| if old as u32 >= b as u32 { 0 } else { old.wrapping_add(1) }),
        "dec" => Some(|_, [old, b, ..]| if old as u32 == 0 || old as u32 > b as u32 { b } else { old - 1 }),
        "add" | "min" | "max" if ty.is_float() => float::operation(name, "", 2),
        "add" | "min" | "max" => int::operation(name, "", 2, false),
        _ => int::logic(name),
    }
}

fn collective(opcode: &str, modifiers: &mut Modifiers, inst: &Inst, source: Option<Type>) -> Option<Collective> {
    use Collective::*;
    match (opcode, inst.dst.len(), inst.src.len()) {
        ("activemask", 1, 0) => Some(ActiveMask),
        ("shfl", 1 | 2, 4) => modifiers.choose(&[
            ("up", ShuffleUp),
            ("down", ShuffleDown),
            ("bfly", ShuffleButterfly),
            ("idx", ShuffleIndex),
        ]),
        // `.uni` was dropped with the hints, so it is what remains.
        ("vote", 1, 2) => {
            modifiers.choose(&[("all", VoteAll), ("any", VoteAny), ("ballot", Ballot)]).or(Some(VoteUniform))
        }
        ("match", 1, 2) => modifiers.has("any").then_some(MatchAny),
        ("redux", 1, 2) => modifiers.take(|word| reduction(word, inst.ty)).map(Reduce),
        ("ldmatrix" | "stmatrix", results, sources) if modifiers.has("m8n8") && inst.ty.bits == 16 => {
            let count = modifiers.choose(&[("x1", 1), ("x2", 2), ("x4", 4)])?;
            let (space, transpose) = (modifiers.space(), modifiers.has("trans"));
            match opcode {
                "ldmatrix" => ((results, sources) == (count, 2)).then_some(LoadMatrix { space, transpose }),
                _ => (sources == count + 2).then_some(StoreMatrix { space, transpose }),
            }
        }
        ("mma", 4, 10) if inst.ty == Type::F32 => {
            let factor = source.filter(|&ty| ty == Type::F16 || ty == Type { kind: Kind::BFloat, ..Type::F16 })?;
            let known = ["m16n8k16", "row", "col", "f32"].iter().all(|word| modifiers.has(word));
            (known && modifiers.take(Type::named) == source).then_some(Multiply(factor))
        }
        _ => None,
    }
}
