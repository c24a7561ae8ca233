//! One launch of one kernel from a file, in a form for people.

use crate::limits::{MAX_BLOCK, MAX_GRID};
use crate::template::is_launchable;
use crate::{Error, Module, Param, Tier, Write, limits};

/// A range of addresses.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Span {
    /// The first address.
    pub start: u64,
    /// The number of bytes.
    pub len: u64,
}

/// What a launch may write.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Explanation {
    /// How much is known.
    pub tier: Tier,
    /// Why, as a clause in lower case.
    pub reason: String,
    /// Sorted and disjoint. Empty unless the tier is proved.
    pub writes: Vec<Span>,
}

/// Reads a decimal or `0x` number, which may be negative.
pub fn parse_argument(text: &str) -> Result<i128, Error> {
    let trimmed = text.trim();
    let (sign, rest) = trimmed.strip_prefix('-').map_or((1, trimmed), |rest| (-1, rest));
    let (digits, radix) = rest.strip_prefix("0x").or(rest.strip_prefix("0X")).map_or((rest, 10), |hex| (hex, 16));
    u64::from_str_radix(digits, radix).map(|magnitude| sign * i128::from(magnitude)).map_err(|_| {
        Error::BadLaunch(format!(
            "the argument `{text}` is not a decimal or 0x integer of up to 64 bits (give a float as its bits)"
        ))
    })
}

/// Predicts the writes of a launch of `kernel` from a PTX, fatbin or cubin `file`, taking its newest PTX.
///
/// Each parameter takes one of `args`, signed or unsigned; a float is given as its bits. A parameter of over 8 bytes,
/// such as a struct, takes one for each 8-byte word. A file that is damaged, huge or without PTX is no error, but
/// an explanation whose tier is not proved.
pub fn explain(
    file: &[u8],
    kernel: &str,
    grid: [u32; 3],
    block: [u32; 3],
    args: &[i128],
) -> Result<Explanation, Error> {
    if !is_launchable(grid, block) {
        return Err(Error::BadLaunch(format!(
            "grid {grid:?} with block {block:?} cannot be launched: \
             a grid's dimensions are from 1 to {MAX_GRID}, and a block's from 1 to {MAX_BLOCK}"
        )));
    }
    let template = match Module::capture(file, None).and_then(|module| module.open(None)?.template(kernel)) {
        Ok(template) => template,
        Err(error @ Error::NoSuchKernel { .. }) => return Err(error),
        Err(error) => {
            let tier = if error == Error::NoPtx { Tier::Guessed } else { Tier::Unknown };
            return Ok(Explanation { tier, reason: error.to_string(), writes: Vec::new() });
        }
    };
    let mut params = vec![0; template.param_bytes()];
    pack(kernel, template.params(), args, &mut params)?;
    let mut writes = Vec::new();
    let tier = template.fill(grid, block, &params, &mut |write| writes.push(write));
    let reason = if tier == template.tier() {
        template.reason()
    } else {
        "with these arguments an index may wrap around, or has no bound"
    };
    Ok(Explanation { tier, reason: reason.into(), writes: flatten(writes) })
}

fn pack(kernel: &str, layout: &[Param], args: &[i128], buffer: &mut [u8]) -> Result<(), Error> {
    let words = layout.iter().flat_map(|param| {
        let end = param.offset + param.size;
        (param.offset..end).step_by(8).map(move |start| start..end.min(start + 8))
    });
    let (wanted, given) = (words.clone().count(), args.len());
    if wanted != given {
        let sizes: Vec<_> = layout.iter().map(|param| param.size.to_string()).collect();
        let mut message = format!("`{kernel}` takes {wanted} argument(s), but got {given}");
        if !layout.is_empty() {
            message += &format!(": its parameters have {} bytes", sizes.join(", "));
        }
        if wanted > layout.len() {
            message += ", and one of over 8 bytes is given as consecutive 8-byte words";
        }
        return Err(Error::BadLaunch(message));
    }
    for (index, (word, &value)) in words.zip(args).enumerate() {
        let bits = word.len() * 8;
        if !(-1 << (bits - 1)..1 << bits).contains(&value) {
            let position = index + 1;
            return Err(Error::BadLaunch(format!("argument {position} is out of range: {value} is over {bits} bits")));
        }
        buffer[word].copy_from_slice(&value.to_le_bytes()[..bits / 8]);
    }
    Ok(())
}

fn flatten(mut writes: Vec<Write>) -> Vec<Span> {
    let mut gap = limits::GAP_BYTES;
    while writes.iter().map(Write::range_count).fold(0, u64::saturating_add) > limits::EXPLAINED_RANGES {
        gap = gap.saturating_mul(2);
        for write in &mut writes {
            let hull = write.hull();
            let whole = Write::contiguous(hull.start, hull.end - hull.start);
            *write = if gap == u64::MAX { whole } else { write.coarsened(gap) };
        }
    }
    let mut ranges: Vec<_> = writes.iter().flat_map(Write::ranges).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    let mut spans: Vec<Span> = Vec::new();
    for range in ranges {
        match spans.last_mut() {
            Some(last) if range.start <= last.start + last.len => last.len = last.len.max(range.end - last.start),
            _ => spans.push(Span { start: range.start, len: range.end - range.start }),
        }
    }
    spans
}
