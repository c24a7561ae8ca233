//! What each opcode can do to memory, and which registers matter for that.

use super::graph::{self, Block};
use crate::Error;
use crate::ptx::{Function, Instruction, Operand, Reg};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Class {
    /// Sets its first operand from the others, in a way that the analysis may follow.
    Computes,
    /// Sets its first operand, if that is a register, to something that is not followed.
    Clobbers,
    /// Changes neither registers nor global memory.
    Inert,
    /// May write global memory at its first address operand.
    Writes,
    Calls,
    /// Branches or ends the thread.
    Leaves,
    Unknown,
}

/// The first state space among the modifiers, which is that of the destination. `None` means generic.
pub(super) fn space<'a>(instruction: &Instruction<'a>) -> Option<&'a str> {
    let mut names = instruction.modifiers.iter().map(|modifier| modifier.split(':').next().unwrap_or(modifier));
    names.find(|name| matches!(*name, "global" | "shared" | "local" | "param" | "const"))
}

/// Whether an instruction's type is wide enough for a pointer.
pub(super) fn is_wide(instruction: &Instruction) -> bool {
    instruction.modifiers.iter().any(|name| matches!(*name, "b64" | "u64" | "s64" | "b128"))
}

/// The modifiers that make a `cp` something other than a copy.
const COPY_CONTROLS: [&str; 5] = ["prefetch", "mbarrier", "commit_group", "wait_group", "wait_all"];

fn classify(instruction: &Instruction) -> Class {
    let may_be_global = || matches!(space(instruction), None | Some("global"));
    let writes_if = |writes: bool| if writes { Class::Writes } else { Class::Clobbers };
    match instruction.opcode {
        _ if graph::leaves(instruction) => Class::Leaves,
        "call" => Class::Calls,
        "ld" | "st" if space(instruction) == Some("param") => Class::Computes,
        "ld" if space(instruction).is_none() => Class::Computes,
        "cp" if COPY_CONTROLS.iter().any(|control| instruction.has(control)) => Class::Inert,
        "st" | "atom" | "red" | "cp" | "discard" | "tensormap" => writes_if(may_be_global()),
        "wmma" => writes_if(instruction.has("store") && may_be_global()),
        "multimem" => writes_if(!instruction.has("ld_reduce")),
        "sust" | "sured" => Class::Writes,
        "mov" | "cvt" | "cvta" | "add" | "sub" | "mul" | "mad" | "div" | "rem" | "abs" | "neg" | "min" | "max"
        | "and" | "or" | "xor" | "not" | "shl" | "shr" | "bfe" | "bfi" | "setp" | "selp" | "shfl" | "mapa" => {
            Class::Computes
        }
        "bar" | "barrier" if instruction.has("red") => Class::Clobbers,
        // With `.red` it has a second result.
        "tcgen05" if instruction.has("red") => Class::Unknown,
        "tcgen05" if instruction.has("ld") => Class::Clobbers,
        "bar" | "barrier" | "tcgen05" | "membar" | "fence" | "prefetch" | "prefetchu" | "applypriority"
        | "nanosleep" | "pmevent" | "brkpt" | "griddepcontrol" | "setmaxnreg" | "stackrestore" | "stmatrix" => {
            Class::Inert
        }
        "ld"
        | "ldu"
        | "ldmatrix"
        | "movmatrix"
        | "mma"
        | "wgmma"
        | "mbarrier"
        | "clusterlaunchcontrol"
        | "fma"
        | "rcp"
        | "sqrt"
        | "rsqrt"
        | "sin"
        | "cos"
        | "lg2"
        | "ex2"
        | "tanh"
        | "testp"
        | "copysign"
        | "addc"
        | "subc"
        | "madc"
        | "mul24"
        | "mad24"
        | "sad"
        | "popc"
        | "clz"
        | "bfind"
        | "fns"
        | "brev"
        | "bmsk"
        | "szext"
        | "dp4a"
        | "dp2a"
        | "set"
        | "slct"
        | "cnot"
        | "lop3"
        | "shf"
        | "prmt"
        | "isspacep"
        | "istypep"
        | "getctarank"
        | "createpolicy"
        | "tex"
        | "tld4"
        | "txq"
        | "suld"
        | "suq"
        | "vote"
        | "match"
        | "activemask"
        | "redux"
        | "elect"
        | "alloca"
        | "stacksave"
        | "vadd"
        | "vsub"
        | "vabsdiff"
        | "vmin"
        | "vmax"
        | "vshl"
        | "vshr"
        | "vmad"
        | "vset"
        | "vadd2"
        | "vsub2"
        | "vavrg2"
        | "vabsdiff2"
        | "vmin2"
        | "vmax2"
        | "vset2"
        | "vadd4"
        | "vsub4"
        | "vavrg4"
        | "vabsdiff4"
        | "vmin4"
        | "vmax4"
        | "vset4" => Class::Clobbers,
        _ => Class::Unknown,
    }
}

/// Calls `visit` with each register that an instruction may set.
pub(super) fn for_each_result(instruction: &Instruction, class: Class, visit: &mut impl FnMut(Reg)) {
    match (class, instruction.operands.first()) {
        (Class::Unknown, _) => instruction.operands.iter().for_each(|operand| operand.for_each_reg(visit)),
        (Class::Inert | Class::Leaves, _) | (_, None) => {}
        (Class::Computes, Some(variable)) if instruction.opcode == "st" => variable.for_each_reg(visit),
        (Class::Calls, Some(Operand::Reg(_))) | (_, Some(Operand::Address(..))) => {}
        (_, Some(first)) => first.for_each_reg(visit),
    }
}

/// A function, ready to be executed.
pub(super) struct Prepared<'a> {
    pub function: Function<'a>,
    pub classes: Vec<Class>,
    pub blocks: Vec<Block>,
    /// For each register that an address or a branch may depend on, its place in the state.
    pub slots: Vec<Option<usize>>,
    pub slot_count: usize,
    /// Whether it can come by a pointer in any other way than as an argument.
    pub may_load_pointers: bool,
}

impl<'a> Prepared<'a> {
    pub fn new(function: Function<'a>) -> Result<Self, Error> {
        let classes: Vec<_> = function.instructions.iter().map(classify).collect();
        for (instruction, class) in function.instructions.iter().zip(&classes) {
            if let (Class::Computes, None) | (Class::Computes | Class::Clobbers, Some(Operand::Other)) =
                (class, instruction.operands.first())
            {
                return Err(Error::malformed(format!("`{}` has no valid destination", instruction.mnemonic())));
            }
        }
        let blocks = graph::blocks(&function.instructions)?;
        let (slots, slot_count) = slice(&function, &classes);
        let may_load_pointers = function.instructions.iter().any(|instruction| {
            let is_load = matches!(instruction.opcode, "ld" | "ldu" | "atom") && is_wide(instruction);
            instruction.opcode == "call" || (is_load && !matches!(space(instruction), Some("local" | "param")))
        });
        Ok(Self { function, classes, blocks, slots, slot_count, may_load_pointers })
    }
}

/// Finds the registers that matter, so that the arithmetic on data is never executed.
fn slice(function: &Function, classes: &[Class]) -> (Vec<Option<usize>>, usize) {
    let mut setters = vec![Vec::new(); function.register_count];
    let mut pending = function.outputs.clone();
    for (index, (instruction, &class)) in function.instructions.iter().zip(classes).enumerate() {
        let inputs = match class {
            Class::Writes if matches!(instruction.opcode, "st" | "red") => instruction.operands.get(..1),
            Class::Writes if instruction.opcode == "atom" => instruction.operands.get(1..2),
            Class::Writes | Class::Calls | Class::Leaves => Some(&instruction.operands[..]),
            Class::Computes => {
                for_each_result(instruction, class, &mut |reg| setters[reg].push(index));
                continue;
            }
            _ => continue,
        };
        for operand in inputs.unwrap_or_default().iter().chain(&instruction.guard) {
            operand.for_each_reg(&mut |reg| pending.push(reg));
        }
    }
    let (mut slots, mut count) = (vec![None; function.register_count], 0);
    let mut visited = vec![false; classes.len()];
    while let Some(reg) = pending.pop() {
        if slots[reg].is_some() {
            continue;
        }
        slots[reg] = Some(count);
        count += 1;
        for &index in &setters[reg] {
            let instruction = &function.instructions[index];
            let is_float = instruction.modifiers.iter().any(|name| matches!(*name, "f32" | "f64" | "f16" | "bf16"));
            if !std::mem::replace(&mut visited[index], true) && !is_float {
                for operand in instruction.operands[1..].iter().chain(&instruction.guard) {
                    operand.for_each_reg(&mut |reg| pending.push(reg));
                }
            }
        }
    }
    (slots, count)
}
