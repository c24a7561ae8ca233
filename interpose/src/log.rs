//! The last things that gpunap has done in this process. They stay in memory until `gpunap log` asks for them.
//!
//! It holds no file and prints nothing. Only gpunap's own threads write to it, and a forked child has none of those.

use std::collections::VecDeque;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use crate::lock;

const LINES: usize = 256;
const LONGEST: usize = 400;

static LOG: Mutex<VecDeque<String>> = Mutex::new(VecDeque::new());

/// Adds a line, after the time of day in UTC.
pub fn note(text: impl Display) {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let (hour, minute, second) = (now.as_secs() / 3600 % 24, now.as_secs() / 60 % 60, now.as_secs() % 60);
    let line = format!("{hour:02}:{minute:02}:{second:02}.{:06}Z {:.LONGEST$}", now.subsec_micros(), text.to_string());
    let mut log = lock(&LOG);
    if log.len() == LINES {
        log.pop_front();
    }
    log.push_back(line);
}

/// The lines, oldest first.
pub fn lines() -> Vec<String> {
    lock(&LOG).iter().cloned().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_keeps_the_newest_lines_and_cuts_long_ones() {
        (0..LINES + 5).for_each(|number| note(format_args!("{number} {}", "é".repeat(1000))));
        let lines = lines();
        assert!(lines.len() == LINES && lines[0].contains("Z 5 é"), "{}", lines[0]);
        assert!(lines.iter().all(|line| line.chars().count() < LONGEST + 20));
    }
}
