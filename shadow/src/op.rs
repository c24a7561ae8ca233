//! The integer operations of a template's program.

/// No bound.
pub(crate) const NONE: i64 = i64::MIN;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Op {
    /// The signed integer of `b` bytes at offset `a` of the parameters.
    Load,
    Add,
    /// Zero times `NONE` is zero.
    Mul,
    /// Division that rounds down, by a positive number.
    Div,
    Rem,
    /// Division that rounds towards zero.
    Quot,
    Min,
    Max,
    /// The smaller of two upper bounds, either of which may be `NONE`.
    Tighter,
    /// `b` if `a` is at least zero.
    Gate,
    And,
    Or,
    Xor,
    /// Two to the power of `a`.
    Pow2,
    /// `Div` by two to the power of `b`, which is a constant below 63.
    Shift,
    /// The low `b` bits of `a`, as a signed or an unsigned number.
    Signed,
    Unsigned,
}

impl Op {
    #[inline(always)]
    pub fn apply(self, a: i64, b: i64, params: &[u8]) -> Option<i64> {
        if a == NONE || b == NONE {
            return match self {
                Self::Tighter => Some(a.max(b)),
                Self::Mul if a == 0 || b == 0 => Some(0),
                _ => None,
            };
        }
        match self {
            Self::Load => match *params.get(a as usize..)?.get(..b as usize)? {
                [a, b, c, d, e, f, g, h] => Some(i64::from_le_bytes([a, b, c, d, e, f, g, h])),
                [a, b, c, d] => Some(i32::from_le_bytes([a, b, c, d]).into()),
                [a, b] => Some(i16::from_le_bytes([a, b]).into()),
                [a] => Some((a as i8).into()),
                _ => None,
            },
            Self::Add => a.checked_add(b),
            Self::Mul => a.checked_mul(b),
            Self::Div => (b > 0).then(|| a.div_euclid(b)),
            Self::Rem => (b > 0).then(|| a.rem_euclid(b)),
            Self::Quot => a.checked_div(b),
            Self::Min | Self::Tighter => Some(a.min(b)),
            Self::Max => Some(a.max(b)),
            Self::Gate => (a >= 0).then_some(b),
            Self::And => Some(a & b),
            Self::Or => Some(a | b),
            Self::Xor => Some(a ^ b),
            Self::Pow2 => (0..63).contains(&a).then(|| 1 << a),
            Self::Shift => Some(a >> b),
            Self::Signed => Some(a << (64 - b) >> (64 - b)),
            Self::Unsigned => ((a as u64) << (64 - b) >> (64 - b)).try_into().ok(),
        }
    }
}
