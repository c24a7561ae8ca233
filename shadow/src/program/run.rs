//! A finished program, and its interpreter.

use super::{FIRST_DIM, FIXED_SLOTS, Linear, NONE, Op};

/// The values of a program at one launch.
pub(crate) struct Slots<'a>(&'a mut [i64]);

impl<'a> Slots<'a> {
    /// `space` comes zeroed.
    pub fn new(space: &'a mut [i64]) -> Self {
        Self(space)
    }

    #[inline(always)]
    pub fn known(&self, value: Linear) -> Option<i64> {
        let known = |value: &i64| *value != NONE;
        Some(self.0[value.slot as usize])
            .filter(known)?
            .checked_mul(value.scale)?
            .checked_add(value.offset)
            .filter(known)
    }

    #[inline(always)]
    pub fn get(&self, value: Linear) -> i64 {
        self.known(value).unwrap_or(NONE)
    }

    /// Whether a condition is at least zero, or `NONE`.
    #[inline]
    pub fn may_hold(&self, condition: Linear) -> bool {
        self.known(condition).is_none_or(|value| value >= 0)
    }
}

/// How much of the operands' `slot * scale + offset` has to be computed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Form {
    /// Both are a slot as it is.
    Plain,
    /// The second is a constant.
    Constant,
    Scaled,
}

impl Form {
    pub fn of(a: Linear, b: Linear) -> Self {
        match () {
            () if b.as_constant().is_some() => Self::Constant,
            () if [a, b].iter().all(|value| (value.scale, value.offset) == (1, 0)) => Self::Plain,
            () => Self::Scaled,
        }
    }
}

/// Consecutive operations of one kind, for which the interpreter decides only once what to do.
#[derive(Debug, Clone, Copy)]
pub(super) struct Batch {
    pub op: Op,
    pub form: Form,
    /// The index of the first operation, and of the one after the last.
    pub start: u32,
    pub end: u32,
}

/// Batches that are skipped at a launch where `condition` is negative.
#[derive(Debug, Clone)]
pub(super) struct Section {
    pub condition: Linear,
    pub batches: Vec<Batch>,
}

#[derive(Debug, Clone, Default)]
pub(crate) struct Program {
    /// Operation `i` computes slot `FIXED_SLOTS + i`.
    pub(super) operands: Vec<[Linear; 2]>,
    pub(super) sections: Vec<Section>,
}

impl Program {
    pub fn slots(&self) -> usize {
        FIXED_SLOTS + self.operands.len()
    }

    /// Computes which patterns are reached, and the values of those that are.
    pub fn run(&self, dims: &[u32; 6], params: &[u8], slots: &mut Slots) {
        // A local copy of the slice stays in registers.
        let slots = &mut Slots(slots.0);
        slots.0[1] = NONE;
        slots.0[FIRST_DIM..FIXED_SLOTS].copy_from_slice(&dims.map(i64::from));
        for section in &self.sections {
            if !slots.may_hold(section.condition) {
                continue;
            }
            for batch in &section.batches {
                // Each arm gets loops of its own, in which the operation is a constant.
                macro_rules! dispatch {
                    ($($op:ident)*) => {
                        match batch.op {
                            $(Op::$op => self.run_batch(Op::$op, batch, params, slots),)*
                        }
                    };
                }
                dispatch!(Load Add Mul Div Rem Quot Min Max Tighter Gate And Or Xor Pow2 Shift Signed Unsigned);
            }
        }
    }

    #[inline(always)]
    fn run_batch(&self, op: Op, batch: &Batch, params: &[u8], slots: &mut Slots) {
        let (start, end) = (batch.start as usize, batch.end as usize);
        let operations = self.operands[start..end].iter().zip(FIXED_SLOTS + start..);

        match batch.form {
            Form::Plain => {
                for ([a, b], to) in operations {
                    slots.0[to] = op.apply(slots.0[a.slot as usize], slots.0[b.slot as usize], params).unwrap_or(NONE);
                }
            }
            Form::Constant => {
                for ([a, b], to) in operations {
                    slots.0[to] = op.apply(slots.get(*a), b.offset, params).unwrap_or(NONE);
                }
            }
            Form::Scaled => {
                for ([a, b], to) in operations {
                    slots.0[to] = op.apply(slots.get(*a), slots.get(*b), params).unwrap_or(NONE);
                }
            }
        }
    }
}
