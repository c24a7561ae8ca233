//! The decoded form of a module.

use crate::{Param, Variable};

#[derive(Debug, Clone, Default)]
pub struct Program {
    pub functions: Vec<Function>,
    pub variables: Vec<Variable>,
    /// Every static `.shared` variable of the module has its own place; dynamic shared memory follows them.
    pub static_shared: usize,
}

#[derive(Debug, Clone, Default)]
pub struct Function {
    pub name: String,
    pub is_kernel: bool,
    pub is_defined: bool,
    /// In the parameter block for a kernel, otherwise in the frame.
    pub params: Vec<Param>,
    pub results: Vec<Param>,
    pub required_block: Option<[u32; 3]>,
    pub registers: usize,
    /// Bytes of local memory for one call.
    pub frame: usize,
    pub code: Vec<Inst>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Unsigned,
    Signed,
    Float,
    BFloat,
}

/// A scalar type, or two 16-bit values packed into one register.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Type {
    pub kind: Kind,
    pub bits: u8,
    pub pair: bool,
}

impl Type {
    pub const U32: Self = Self { kind: Kind::Unsigned, bits: 32, pair: false };
    pub const F16: Self = Self { kind: Kind::Float, bits: 16, pair: false };
    pub const F32: Self = Self { kind: Kind::Float, bits: 32, pair: false };

    pub fn named(name: &str) -> Option<Self> {
        if name == "pred" {
            return Some(Self { bits: 1, ..Self::U32 });
        }
        let (letters, width) = name.split_at(name.find(|c: char| c.is_ascii_digit())?);
        let (bits, pair) = if width == "16x2" { (16, true) } else { (width.parse().ok()?, false) };
        let kind = match (letters, bits) {
            ("u" | "b", 8 | 16 | 32 | 64) if !pair => Kind::Unsigned,
            ("s", 8 | 16 | 32 | 64) if !pair => Kind::Signed,
            ("f", 16 | 32 | 64) => Kind::Float,
            ("bf", 16) => Kind::BFloat,
            _ => return None,
        };
        Some(Self { kind, bits, pair })
    }

    pub fn is_float(self) -> bool {
        matches!(self.kind, Kind::Float | Kind::BFloat)
    }

    pub fn bytes(self) -> usize {
        usize::from(self.bits / 8) << u8::from(self.pair)
    }

    /// Drops the bits above the type and extends what is left. Registers may hold anything above their width, so
    /// whatever depends on the upper bits goes through here.
    pub fn extend(self, raw: u64) -> u64 {
        let spare = 64 - (self.bits << u8::from(self.pair));
        if self.kind == Kind::Signed { ((raw << spare) as i64 >> spare) as u64 } else { raw << spare >> spare }
    }

    /// The mathematical value of an integer.
    pub fn value(self, raw: u64) -> i128 {
        let extended = self.extend(raw);
        if self.kind == Kind::Signed { (extended as i64).into() } else { extended.into() }
    }

    /// The value of this integer type that is nearest to `value`.
    pub fn saturate(self, value: i128) -> u64 {
        let low = if self.kind == Kind::Signed { -1 << (self.bits - 1) } else { 0 };
        value.clamp(low, low + (1 << self.bits) - 1) as u64
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Operand {
    Register(u32),
    /// A negated predicate.
    Not(u32),
    Constant(u64),
    /// The local address of a place in the frame.
    Local(u32),
    /// A function's parameter or a call's argument. These live in the frame too.
    Argument {
        offset: u32,
        size: u32,
    },
    Variable(u32),
    DynamicShared,
    Special(Special),
    /// `_`, a destination that nobody reads.
    Sink,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Special {
    Tid(u8),
    Ntid(u8),
    Ctaid(u8),
    Nctaid(u8),
    Lane,
    Warp,
    LaneMask(Relation),
    DynamicSharedSize,
    Clock,
}

#[derive(Debug, Clone)]
pub struct Inst {
    pub op: Op,
    pub guard: Option<Operand>,
    pub ty: Type,
    pub modes: Modes,
    pub dst: Box<[Operand]>,
    /// Vectors are flattened, and an address is two operands: base and offset.
    pub src: Box<[Operand]>,
    pub line: u32,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Modes {
    pub round: Round,
    /// Round to a whole number.
    pub integral: bool,
    pub ftz: bool,
    pub sat: bool,
    pub relu: bool,
    pub keep_nan: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Round {
    #[default]
    Nearest,
    Zero,
    Down,
    Up,
}

/// The outcomes of a comparison that count as true.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Relation(pub u8);

impl Relation {
    pub const LESS: u8 = 1;
    pub const EQUAL: u8 = 2;
    pub const GREATER: u8 = 4;
    pub const UNORDERED: u8 = 8;

    pub fn holds(self, outcome: Option<std::cmp::Ordering>) -> bool {
        self.0 & outcome.map_or(Self::UNORDERED, |order| 1 << (order as i8 + 1)) != 0
    }
}

/// Global, constant and parameter addresses are generic addresses as they stand.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Space {
    Generic,
    Global,
    Shared,
    Local,
}

/// An operation on up to four source values of the instruction's type.
pub type Compute = fn(&Inst, [u64; 4]) -> u64;

#[derive(Debug, Clone)]
pub enum Op {
    Compute(Compute),
    /// `add`, `sub` and `mad` with a carry. The function gives the two terms.
    Carry {
        terms: fn(Type, [u64; 4]) -> (u64, u64),
        subtract: bool,
        carry_in: bool,
        carry_out: bool,
    },
    Pack,
    Unpack,
    Convert(Type),
    /// `setp`, with the operation that joins a third predicate.
    Compare(Relation, Option<Compute>),
    /// `set`, with the type compared and the value for true.
    Set(Relation, Type, u64),
    ToGeneric(Space),
    FromGeneric(Space),
    IsSpace(Space),
    Load(Space),
    Store(Space),
    /// The function gets the old value and then the operands.
    Atomic(Space, Compute),
    CopyToShared,
    Branch(usize),
    BranchTable(Box<[usize]>),
    Call,
    Return,
    Exit,
    Trap,
    /// Fences and hints, which change nothing when threads take turns.
    Nothing,
    Barrier(Barrier),
    Warp(Collective),
    Unsupported(Box<str>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Barrier {
    Sync,
    Count,
    All,
    Any,
}

#[derive(Debug, Clone, Copy)]
pub enum Collective {
    Sync,
    ActiveMask,
    ShuffleUp,
    ShuffleDown,
    ShuffleButterfly,
    ShuffleIndex,
    VoteAll,
    VoteAny,
    VoteUniform,
    Ballot,
    MatchAny,
    Reduce(Compute),
    LoadMatrix {
        space: Space,
        transpose: bool,
    },
    StoreMatrix {
        space: Space,
        transpose: bool,
    },
    /// `mma.m16n8k16` with single-precision sums of products of this type.
    Multiply(Type),
}
