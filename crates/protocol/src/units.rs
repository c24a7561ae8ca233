//! Durations and sizes, as people type them.

use std::time::Duration;

/// Splits `1.5 h` into its number and its unit.
fn split(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

/// Reads `90s`, `5m`, `5 min`, `1.5h` or `1h 30m`.
pub fn duration(text: &str) -> Result<Duration, String> {
    let unreadable = || format!("'{text}' is not a duration; write it like 90s, 5m, 5 min or 1h30m");
    let (mut rest, mut seconds) = (text, 0.0);
    loop {
        let (number, after) = split(rest).ok_or_else(unreadable)?;
        let unit;
        (unit, rest) = after.split_at(after.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(after.len()));
        seconds += number
            * match unit.to_lowercase().as_str() {
                "" if number == 0.0 && rest.is_empty() => 0.0,
                "" if rest.is_empty() && seconds == 0.0 => {
                    return Err(format!("'{text}' has no unit; write {number}s for seconds or {number}m for minutes"));
                }
                "ms" | "msec" | "millisecond" | "milliseconds" => 0.001,
                "s" | "sec" | "secs" | "second" | "seconds" => 1.0,
                "m" | "min" | "mins" | "minute" | "minutes" => 60.0,
                "h" | "hr" | "hrs" | "hour" | "hours" => 3600.0,
                "d" | "day" | "days" => 86400.0,
                _ => return Err(unreadable()),
            };
        if rest.trim().is_empty() {
            const CENTURY: f64 = 100.0 * 365.0 * 86400.0;
            return if seconds <= CENTURY {
                Ok(Duration::from_secs_f64(seconds))
            } else {
                Err(format!("'{text}' is too long"))
            };
        }
    }
}

/// Reads `8G` and `8GiB` as binary, as Slurm and Docker do, and `8GB` as decimal.
pub fn size(text: &str) -> Result<u64, String> {
    let unreadable = || format!("'{text}' is not a size; write it like 512M, 8G, 8GiB or 8GB");
    let (number, unit) = split(text).ok_or_else(unreadable)?;
    let lower = unit.to_lowercase();
    let factor = match lower.split_at_checked(1) {
        None if number == 0.0 => 1.0,
        None => return Err(format!("'{text}' has no unit; write {number}G, {number}M or {number}B")),
        Some(("b", "" | "yte" | "ytes")) => 1.0,
        Some((_, "b")) if unit.starts_with(char::is_uppercase) && unit.ends_with('b') => {
            return Err(format!("'{text}' could mean bits or bytes; write {number}{}", unit.to_uppercase()));
        }
        Some((prefix, suffix @ ("" | "i" | "ib" | "b"))) => {
            let power = "kmgt".find(prefix).ok_or_else(unreadable)? as i32 + 1;
            if suffix == "b" { 1000f64 } else { 1024f64 }.powi(power)
        }
        _ => return Err(unreadable()),
    };
    let bytes = (number * factor).round();
    if bytes < 2f64.powi(60) { Ok(bytes as u64) } else { Err(format!("'{text}' is too large")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations() {
        let forms = [
            ("90s", 90.0),
            ("5m", 300.0),
            (" 5 min ", 300.0),
            ("1.5H", 5400.0),
            ("1h 30m", 5400.0),
            ("250ms", 0.25),
            ("0", 0.0),
        ];
        for (text, seconds) in forms {
            assert_eq!(duration(text), Ok(Duration::from_secs_f64(seconds)), "{text}");
        }
        assert!(duration("5").unwrap_err().contains("5s for seconds or 5m for minutes"));
        for text in ["", "m", "-5s", "1,5h", "1h30", "5:00", "5 parsecs", "1e9s", "99999999d", "5µs"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes() {
        let forms = [
            ("8G", 8 << 30),
            ("8GiB", 8 << 30),
            ("8 gi", 8 << 30),
            ("8GB", 8_000_000_000),
            ("1.5k", 1536),
            ("7B", 7),
            ("0", 0),
        ];
        for (text, bytes) in forms {
            assert_eq!(size(text), Ok(bytes), "{text}");
        }
        assert!(size("8").unwrap_err().contains("no unit"));
        assert!(size("8Gb").unwrap_err().contains("bits or bytes"));
        for text in ["", "G", "-1G", "1,5G", "8X", "8é", "99999999T"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
